// SPDX-License-Identifier: GPL-2.0
/* Random steps on /dev/gmm. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>

#include "random.h"

#define ROOM 256

struct call {
	unsigned long number;
	const struct client *client;
	_Atomic uint64_t *handle;
	union {
		uint32_t size;
		struct gmm_ioc_info info;
		struct gmm_ioc_track track;
		struct gmm_ioc_revalidate revalidate;
		struct gmm_ioc_untrack untrack;
		struct gmm_ioc_relabel relabel;
		unsigned char bytes[ROOM];
	};
};

static const struct client *any_context(struct actor *a)
{
	return &a->round->contexts[below(a, CONTEXTS)];
}

static void fill_label(struct actor *a, char label[GMM_LABEL_SIZE])
{
	for (size_t i = 0; i < GMM_LABEL_SIZE; i++)
		label[i] = (char)draw(a);
	label[below(a, GMM_LABEL_SIZE)] = '\0';
}

static void fill_track(struct actor *a, struct gmm_ioc_track *track)
{
	uintptr_t arena = (uintptr_t)a->round->arena;

	track->size = sizeof(*track);
	track->flags = below(a, 4) ? 0 : GMM_TRACK_WATCH;
	track->addr = arena + below(a, ARENA_PAGES * PAGE);
	track->length = 1 + below(a, ONE_OF(a, 1, 4, 16) * PAGE);
	if (!below(a, 8))
		track->addr = ONE_OF(a, 0, arena - 1, (uintptr_t)track, (uintptr_t)fill_track,
				     (uintptr_t)any_context(a)->table, 1ULL << 47, 1ULL << 63);
	if (!below(a, 32))
		track->length = 1ULL << (47 + below(a, 16));
	fill_label(a, track->label);
}

/* Well formed, but its range may be unmapped and its handle dead. */
static void make_call(struct actor *a, struct call *call)
{
	size_t context = below(a, CONTEXTS);
	uint64_t handle;

	memset(call, 0, sizeof(*call));
	call->number = ONE_OF(a, GMM_IOC_INFO, GMM_IOC_TRACK, GMM_IOC_TRACK, GMM_IOC_TRACK,
			      GMM_IOC_REVALIDATE, GMM_IOC_REVALIDATE, GMM_IOC_REVALIDATE,
			      GMM_IOC_UNTRACK, GMM_IOC_RELABEL);
	call->client = &a->round->contexts[context];
	call->handle = &a->round->handles[context][below(a, HANDLES)];
	handle = *call->handle ^ (below(a, 16) ? 0 : 1ULL << below(a, 64));

	switch (call->number) {
	case GMM_IOC_INFO:
		call->info = (struct gmm_ioc_info){ sizeof(call->info), below(a, 3) };
		break;
	case GMM_IOC_TRACK:
		fill_track(a, &call->track);
		break;
	case GMM_IOC_REVALIDATE:
		call->revalidate =
			(struct gmm_ioc_revalidate){ sizeof(call->revalidate), 0, handle };
		break;
	case GMM_IOC_UNTRACK:
		call->untrack = (struct gmm_ioc_untrack){ sizeof(call->untrack), 0, handle };
		break;
	default:
		call->relabel = (struct gmm_ioc_relabel){ sizeof(call->relabel), 0, handle };
		fill_label(a, call->relabel.label);
	}
}

static int issue(struct actor *a, const struct call *call, void *cmd)
{
	a->round->tally->ioctls++;
	return client_ioctl(call->client, call->number, cmd);
}

/* Whether a call that is well formed may end so. */
static bool is_fair(const struct call *call, int ret)
{
	if (call->number == GMM_IOC_INFO)
		return !ret;
	return !ret || ret == (call->number == GMM_IOC_TRACK ? -EFAULT : -ENOENT);
}

static void check_reply(struct actor *a, const struct call *call)
{
	const uint32_t both = GMM_RANGE_PINNED | GMM_RANGE_OVER_LIMIT;
	struct tally *tally = a->round->tally;
	uint32_t flags = call->track.range_flags;

	switch (call->number) {
	case GMM_IOC_INFO:
		CHECK(call->info.abi == GMM_ABI_VERSION, "ABI %u", call->info.abi);
		break;
	case GMM_IOC_TRACK:
		CHECK(GMM_SLOT_STATE(call->track.handle) == GMM_SLOT_VALID &&
			      GMM_SLOT_GENERATION(call->track.handle),
		      "handle %#llx", call->track.handle);
		CHECK(!(flags & ~(both | GMM_RANGE_SHARED)) && (flags & both) != both &&
			      !(call->track.flags && (flags & both)),
		      "flags %#x gave range flags %#x", call->track.flags, flags);
		tally->pinned += !!(flags & GMM_RANGE_PINNED);
		tally->over_limit += !!(flags & GMM_RANGE_OVER_LIMIT);
		/* Most are released, and the rest left to the context's end. */
		if (below(a, 8))
			client_untrack(call->client, *call->handle);
		*call->handle = call->track.handle;
		break;
	case GMM_IOC_REVALIDATE:
		CHECK(call->revalidate.verdict <= GMM_VERDICT_REPLACED, "verdict %u",
		      call->revalidate.verdict);
		tally->verdicts[call->revalidate.verdict]++;
		*call->handle = call->revalidate.handle;
		break;
	default:
		break;
	}
}

void step_ioctl(struct actor *a)
{
	struct call call;
	size_t known;
	int ret;

	make_call(a, &call);
	known = call.size;
	if (!below(a, 4))
		call.size += below(a, ROOM - known);
	ret = issue(a, &call, call.bytes);
	CHECK(is_fair(&call, ret), "ioctl %#lx gave %d", call.number, ret);
	for (size_t i = known; i < ROOM; i++)
		CHECK(!call.bytes[i], "ioctl %#lx wrote byte %zu", call.number, i);
	if (!ret)
		check_reply(a, &call);
}

/* Returns the errno that the call now deserves, or 0 if it has no field to spoil. */
static int spoil_field(struct actor *a, struct call *call)
{
	uint32_t bit = 2U << below(a, 31);

	switch (call->number) {
	case GMM_IOC_TRACK:
		switch (below(a, 4)) {
		case 0:
			call->track.flags |= bit;
			return EOPNOTSUPP;
		case 1:
			call->track.reserved = bit;
			return EOPNOTSUPP;
		case 2:
			call->track.addr |= PAGE;
			call->track.length = ONE_OF(a, 0, UINT64_MAX);
			return EINVAL;
		default:
			memset(call->track.label, 'x', GMM_LABEL_SIZE);
			return EINVAL;
		}
	case GMM_IOC_UNTRACK:
		call->untrack.reserved = bit;
		return EOPNOTSUPP;
	case GMM_IOC_RELABEL:
		if (below(a, 2)) {
			call->relabel.reserved = bit;
			return EOPNOTSUPP;
		}
		memset(call->relabel.label, 'x', GMM_LABEL_SIZE);
		return EINVAL;
	default:
		return 0;
	}
}

/* Likewise, for any call. It may move the struct. */
static int spoil(struct actor *a, struct call *call, void **cmd)
{
	size_t size = call->size, part = below(a, size);

	switch (below(a, 7)) {
	case 0:
		call->size = ONE_OF(a, part, 4097, 4097 + below(a, INT32_MAX), UINT32_MAX);
		return EINVAL;
	case 1:
		call->size = ROOM;
		call->bytes[size + below(a, ROOM - size)] = 1 + below(a, 255);
		return E2BIG;
	case 2:
		call->number = ONE_OF(a, _IO(GMM_IOC_TYPE, below(a, 0x80)),
				      GMM_IOC_RELABEL + 1 + below(a, 0x40),
				      call->number | 1UL << (16 + below(a, 16)));
		return ENOTTY;
	case 3:
		*cmd = memcpy(a->own + PAGE - part, call->bytes, part);
		return EFAULT;
	default:
		return spoil_field(a, call);
	}
}

/* Any one byte is wrong, and perhaps the reply cannot be written. */
static void issue_garbled(struct actor *a, struct call *call)
{
	bool read_only = !below(a, 4);
	int ret;

	call->bytes[below(a, call->size)] ^= below(a, 256);
	memset(a->own, 0, PAGE);
	memcpy(a->own, call->bytes, ROOM);
	MUST(!read_only || !mprotect(a->own, PAGE, PROT_READ));
	ret = issue(a, call, a->own);
	MUST(!read_only || !mprotect(a->own, PAGE, PROT_RW));
	CHECK(is_fair(call, ret) || ret == -EINVAL || ret == -EFAULT || ret == -EOPNOTSUPP,
	      "a garbled ioctl %#lx gave %d", call->number, ret);
}

void step_bad_ioctl(struct actor *a)
{
	struct call call;
	void *cmd = call.bytes;
	int deserved, ret;

	make_call(a, &call);
	deserved = below(a, 4) ? spoil(a, &call, &cmd) : 0;
	if (!deserved) {
		issue_garbled(a, &call);
		return;
	}
	ret = issue(a, &call, cmd);
	CHECK(ret == -deserved, "ioctl %#lx gave %d, not %d", call.number, ret, -deserved);
	a->round->tally->refused++;
}

void step_map_table(struct actor *a)
{
	const struct client *c = any_context(a);
	size_t whole = c->info.table_size;
	size_t size = ONE_OF(a, 1, PAGE, 1 + below(a, whole), whole, whole + 1);
	size_t offset = below(a, 4) ? 0 : ONE_OF(a, PAGE, whole, 1ULL << 40);
	int prot = below(a, 2) ? PROT_READ : (int)below(a, 8);
	int flags = below(a, 4) ? MAP_SHARED : MAP_PRIVATE;
	char *table = mmap(NULL, size, prot, flags, c->fd, offset);
	bool fits = size <= whole && !offset && flags == MAP_SHARED;
	bool allowed = !(prot & ~PROT_READ);

	a->round->tally->maps++;
	if (table == MAP_FAILED) {
		/* A /dev that is mounted noexec refuses before the module is asked. */
		CHECK((errno == EINVAL && !fits) || (errno == EACCES && !allowed) ||
			      (errno == EPERM && (prot & PROT_EXEC)),
		      "mmap(%zu, %#x, %#x, %zu) gave %d", size, prot, flags, offset, errno);
		return;
	}
	CHECK(fits && allowed, "mmap(%zu, %#x, %#x, %zu) worked", size, prot, flags, offset);
	CHECK(mprotect(table, size, PROT_RW), "the table became writable");
	CHECK(mremap(table, size, size + PAGE, MREMAP_MAYMOVE) == MAP_FAILED, "the table grew");
	madvise(table, size, ONE_OF(a, MADV_DONTNEED, MADV_DOFORK, MADV_REMOVE, MADV_WILLNEED));
	MUST(!mprotect(table, size, PROT_READ));
	(void)*(volatile char *)(table + below(a, size));
	MUST(!munmap(table, size));
}

void step_read(struct actor *a)
{
	const struct client *c = any_context(a);
	struct pollfd event = { c->fd, POLLIN };
	size_t count = below(a, 17);
	uint64_t slot = below(a, HANDLES), word = client_word(c, slot << GMM_SLOT_STATE_BITS);
	ssize_t got = read(c->fd, a->own, count);

	CHECK(count < 8 ? got < 0 && errno == EINVAL : got == 8, "read(%zu) gave %zd", count, got);
	CHECK(!word || GMM_SLOT_INDEX(word) == slot, "slot %d is %#lx", (int)slot, (long)word);
	CHECK(client_ring(c, draw(a)) < c->info.max_ranges, "the ring names no slot");
	poll(&event, 1, 0);
	CHECK(!(event.revents & ~POLLIN), "poll() gave %#x", event.revents);
	if (!below(a, 8))
		CHECK(client_figure(c, "gmm-ranges:") >= 0, "fdinfo has no ranges");
	a->round->tally->others++;
}

void map_table_again(const struct client *c)
{
	MUST(mmap(c->table, c->info.table_size, PROT_READ, MAP_SHARED | MAP_FIXED, c->fd, 0) ==
	     c->table);
}

/* The old context ends in whichever thread is the last to use it. */
void step_reopen(struct actor *a)
{
	const struct client *c = any_context(a);
	int fd = open(DEVICE, O_RDWR);

	MUST(fd >= 0 && dup2(fd, c->fd) == c->fd && !close(fd));
	map_table_again(c);
	a->round->tally->others++;
}
