# SPDX-License-Identifier: ((GPL-2.0 WITH Linux-syscall-note) OR BSD-3-Clause)
---
name: gmm
protocol: genetlink-c
uapi-header: linux/gmm_netlink.h

doc: |
  Who tracks and pins memory through /dev/gmm. The observer is whoever opened the socket. It sees
  the processes that are in its PID namespace and whose maps it could read, and nothing of the
  rest, not even in the totals.

  The family only grows. A client skips the attributes and events that it does not know, and
  expects new values in enums and flags. A request with an attribute that its operation does not
  take is refused.

definitions:
  - name: cause
    type: enum
    entries: [unmap, replace, exit]
  - name: slot-state
    type: enum
    header: linux/gmm.h
    name-prefix: gmm-slot-
    entries: [valid, suspect, stale, free]
  - name: range-flags
    type: flags
    header: linux/gmm.h
    name-prefix: gmm-range-
    entries: [pinned, shared, over-limit]

attribute-sets:
  - name: gmm
    attributes:
      - name: pad
        type: pad
      - name: pid
        type: u32
        doc: |
          The process that opened the context, in the observer's PID namespace. Never 0. In a
          request it limits the dump to that process.
      - name: uid
        type: u32
        doc: Its real user id at that time, in the observer's user namespace.
      - name: comm
        type: string
        doc: Its name at that time. Any bytes.
      - name: context
        type: u32
        doc: Tells one open of /dev/gmm from another.
      - name: contexts
        type: u32
        doc: The number of contexts in the totals.
      - name: ranges
        type: u64
        doc: Slots in use, stale ones included.
      - name: pinned-bytes
        type: u64
        doc: Whole pages of the pinned ranges that are not stale. An overlap counts twice.
      - name: watched-bytes
        type: u64
        doc: The same for watched ranges.
      - name: revalidations
        type: u64
        doc: Times that a suspect range was judged.
      - name: stale-unmap
        type: u64
        doc: Ranges that went stale because they were unmapped, or their address space ended.
      - name: stale-replace
        type: u64
        doc: Ranges that went stale because a page was replaced.
      - name: slot
        type: u32
        doc: With the generation, it makes the handle by which the process knows the range.
      - name: generation
        type: u64
        doc: That of the range's handle, which stays the same when the range goes stale.
      - name: state
        type: u32
        enum: slot-state
      - name: flags
        type: u32
        enum: range-flags
      - name: addr
        type: u64
        doc: The virtual address of the range's first page.
      - name: length
        type: u64
        doc: Bytes, in whole pages.
      - name: label
        type: string
        doc: Chosen by the process. Any bytes.
      - name: cause
        type: u32
        enum: cause
      - name: dropped
        type: u64
        doc: Events of this context that the rate limit has dropped since it last said so.

operations:
  list:
    - name: totals-get
      doc: Sums over the contexts that context-get would list.
      attribute-set: gmm
      do:
        reply:
          attributes: [contexts, ranges, pinned-bytes, watched-bytes, revalidations,
                       stale-unmap, stale-replace]
    - name: context-get
      doc: One message for each context. A process may have several.
      attribute-set: gmm
      dump:
        request:
          attributes: [pid]
        reply:
          attributes: [pid, context, uid, comm, ranges, pinned-bytes, watched-bytes,
                       revalidations, stale-unmap, stale-replace]
    - name: range-get
      doc: One message for each range, of one process or of all.
      attribute-set: gmm
      dump:
        request:
          attributes: [pid]
        reply:
          attributes: [pid, context, slot, generation, state, flags, addr, length, label]
    - name: subscribe
      doc: |
        Sends stale events to this socket until it is closed. There is no multicast group, since
        each observer sees different processes under different numbers. A user may have 64
        subscribed sockets; one more gets ENOSPC.
      attribute-set: gmm
      do: {}
    - name: stale
      doc: |
        A range went stale. A context sends at most 100 of these a second. A socket that
        overflows gets ENOBUFS.
      attribute-set: gmm
      event:
        attributes: [pid, context, slot, generation, addr, length, label, cause]
    - name: dropped
      doc: |
        Stale events were not sent. This comes a second after the first of them, or when the
        context is closed.
      attribute-set: gmm
      event:
        attributes: [pid, context, dropped]
