// SPDX-License-Identifier: GPL-2.0
/* Random steps on /dev/gmm. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>

#include "random.h"

#define BUFFER_SIZE 256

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
		unsigned char bytes[BUFFER_SIZE];
	};
};

static const struct client *any_context(struct worker *a)
{
	return &a->round->contexts[random_below(a, CONTEXTS)];
}

static void fill_label(struct worker *a, char label[GMM_LABEL_SIZE])
{
	for (size_t i = 0; i < GMM_LABEL_SIZE; i++)
		label[i] = (char)random_u64(a);
	label[random_below(a, GMM_LABEL_SIZE)] = '\0';
}

static void fill_track(struct worker *a, struct gmm_ioc_track *track)
{
	uintptr_t arena = (uintptr_t)a->round->arena;

	track->size = sizeof(*track);
	track->flags = random_below(a, 4) ? 0 : GMM_TRACK_WATCH;
	track->addr = arena + random_below(a, ARENA_PAGES * PAGE);
	track->length = 1 + random_below(a, ONE_OF(a, 1, 4, 16) * PAGE);
	if (!random_below(a, 8))
		track->addr = ONE_OF(a, 0, arena - 1, (uintptr_t)track, (uintptr_t)fill_track,
				     (uintptr_t)any_context(a)->table, 1ULL << 47, 1ULL << 63);
	if (!random_below(a, 32))
		track->length = 1ULL << (47 + random_below(a, 16));
	fill_label(a, track->label);
}

/* Well formed, but its range may be unmapped and its handle dead. */
static void make_call(struct worker *a, struct call *call)
{
	size_t context = random_below(a, CONTEXTS);
	uint64_t handle;

	memset(call, 0, sizeof(*call));
	call->number = ONE_OF(a, GMM_IOC_INFO, GMM_IOC_TRACK, GMM_IOC_TRACK, GMM_IOC_TRACK,
			      GMM_IOC_REVALIDATE, GMM_IOC_REVALIDATE, GMM_IOC_REVALIDATE,
			      GMM_IOC_UNTRACK, GMM_IOC_RELABEL);
	call->client = &a->round->contexts[context];
	call->handle = &a->round->handles[context][random_below(a, HANDLES)];
	handle = *call->handle ^ (random_below(a, 16) ? 0 : 1ULL << random_below(a, 64));

	switch (call->number) {
	case GMM_IOC_INFO:
		call->info = (struct gmm_ioc_info){ sizeof(call->info), random_below(a, 3) };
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

static int issue(struct worker *a, const struct call *call, void *cmd)
{
	a->round->stats->ioctls++;
	return client_ioctl(call->client, call->number, cmd);
}

/* Returns whether @ret is an allowed result for a well-formed call. */
static bool is_allowed_result(const struct call *call, int ret)
{
	if (call->number == GMM_IOC_INFO)
		return !ret;
	return !ret || ret == (call->number == GMM_IOC_TRACK ? -EFAULT : -ENOENT);
}

static void check_reply(struct worker *a, const struct call *call)
{
	const uint32_t both = GMM_RANGE_PINNED | GMM_RANGE_OVER_LIMIT;
	struct stats *stats = a->round->stats;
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
		      "flags %#x produced range flags %#x", call->track.flags, flags);
		stats->pinned += !!(flags & GMM_RANGE_PINNED);
		stats->over_limit += !!(flags & GMM_RANGE_OVER_LIMIT);
		/* Most ranges are untracked; the rest are left for the context's teardown. */
		if (random_below(a, 8))
			client_untrack(call->client, *call->handle);
		*call->handle = call->track.handle;
		break;
	case GMM_IOC_REVALIDATE:
		CHECK(call->revalidate.verdict <= GMM_VERDICT_REPLACED, "verdict %u",
		      call->revalidate.verdict);
		stats->verdicts[call->revalidate.verdict]++;
		*call->handle = call->revalidate.handle;
		break;
	default:
		break;
	}
}

void step_ioctl(struct worker *a)
{
	struct call call;
	size_t known;
	int ret;

	make_call(a, &call);
	known = call.size;
	if (!random_below(a, 4))
		call.size += random_below(a, BUFFER_SIZE - known);
	ret = issue(a, &call, call.bytes);
	CHECK(is_allowed_result(&call, ret), "ioctl %#lx returned %d", call.number, ret);
	for (size_t i = known; i < BUFFER_SIZE; i++)
		CHECK(!call.bytes[i], "ioctl %#lx wrote byte %zu", call.number, i);
	if (!ret)
		check_reply(a, &call);
}

/* Corrupts one field. Returns the expected errno, or 0 if the call has no such field. */
static int corrupt_field(struct worker *a, struct call *call)
{
	uint32_t bit = 2U << random_below(a, 31);

	switch (call->number) {
	case GMM_IOC_TRACK:
		switch (random_below(a, 4)) {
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
		if (random_below(a, 2)) {
			call->relabel.reserved = bit;
			return EOPNOTSUPP;
		}
		memset(call->relabel.label, 'x', GMM_LABEL_SIZE);
		return EINVAL;
	default:
		return 0;
	}
}

/*
 * Corrupts any call, and may move its struct. Returns the expected errno, or 0 if it changed
 * nothing.
 */
static int corrupt(struct worker *a, struct call *call, void **cmd)
{
	size_t size = call->size, part = random_below(a, size);

	switch (random_below(a, 7)) {
	case 0:
		call->size = ONE_OF(a, part, 4097, 4097 + random_below(a, INT32_MAX), UINT32_MAX);
		return EINVAL;
	case 1:
		call->size = BUFFER_SIZE;
		call->bytes[size + random_below(a, BUFFER_SIZE - size)] = 1 + random_below(a, 255);
		return E2BIG;
	case 2:
		call->number = ONE_OF(a, _IO(GMM_IOC_TYPE, random_below(a, 0x80)),
				      GMM_IOC_RELABEL + 1 + random_below(a, 0x40),
				      call->number | 1UL << (16 + random_below(a, 16)));
		return ENOTTY;
	case 3:
		*cmd = memcpy(a->own + PAGE - part, call->bytes, part);
		return EFAULT;
	default:
		return corrupt_field(a, call);
	}
}

/* Issues the call with one random byte changed, and sometimes with a read-only reply buffer. */
static void issue_garbled(struct worker *a, struct call *call)
{
	bool read_only = !random_below(a, 4);
	int ret;

	call->bytes[random_below(a, call->size)] ^= random_below(a, 256);
	memset(a->own, 0, PAGE);
	memcpy(a->own, call->bytes, BUFFER_SIZE);
	MUST(!read_only || !mprotect(a->own, PAGE, PROT_READ));
	ret = issue(a, call, a->own);
	MUST(!read_only || !mprotect(a->own, PAGE, PROT_RW));
	CHECK(is_allowed_result(call, ret) || ret == -EINVAL || ret == -EFAULT ||
		      ret == -EOPNOTSUPP,
	      "a garbled ioctl %#lx returned %d", call->number, ret);
}

void step_bad_ioctl(struct worker *a)
{
	struct call call;
	void *cmd = call.bytes;
	int expected, ret;

	make_call(a, &call);
	expected = random_below(a, 4) ? corrupt(a, &call, &cmd) : 0;
	if (!expected) {
		issue_garbled(a, &call);
		return;
	}
	ret = issue(a, &call, cmd);
	CHECK(ret == -expected, "ioctl %#lx returned %d, not %d", call.number, ret, -expected);
	a->round->stats->refused++;
}

void step_map_table(struct worker *a)
{
	const struct client *c = any_context(a);
	size_t whole = c->info.table_size;
	size_t size = ONE_OF(a, 1, PAGE, 1 + random_below(a, whole), whole, whole + 1);
	size_t offset = random_below(a, 4) ? 0 : ONE_OF(a, PAGE, whole, 1ULL << 40);
	int prot = random_below(a, 2) ? PROT_READ : (int)random_below(a, 8);
	int flags = random_below(a, 4) ? MAP_SHARED : MAP_PRIVATE;
	char *table = mmap(NULL, size, prot, flags, c->fd, offset);
	bool fits = size <= whole && !offset && flags == MAP_SHARED;
	bool allowed = !(prot & ~PROT_READ);

	a->round->stats->maps++;
	if (table == MAP_FAILED) {
		/* A /dev that is mounted noexec refuses before the module is called. */
		CHECK((errno == EINVAL && !fits) || (errno == EACCES && !allowed) ||
			      (errno == EPERM && (prot & PROT_EXEC)),
		      "mmap(%zu, %#x, %#x, %zu) returned %d", size, prot, flags, offset, errno);
		return;
	}
	CHECK(fits && allowed, "mmap(%zu, %#x, %#x, %zu) worked", size, prot, flags, offset);
	CHECK(mprotect(table, size, PROT_RW), "the table became writable");
	CHECK(mremap(table, size, size + PAGE, MREMAP_MAYMOVE) == MAP_FAILED, "the table grew");
	madvise(table, size, ONE_OF(a, MADV_DONTNEED, MADV_DOFORK, MADV_REMOVE, MADV_WILLNEED));
	MUST(!mprotect(table, size, PROT_READ));
	(void)*(volatile char *)(table + random_below(a, size));
	MUST(!munmap(table, size));
}

void step_read(struct worker *a)
{
	const struct client *c = any_context(a);
	struct pollfd event = { c->fd, POLLIN };
	size_t count = random_below(a, 17);
	uint64_t slot = random_below(a, HANDLES),
		 word = client_word(c, slot << GMM_SLOT_STATE_BITS);
	ssize_t got = read(c->fd, a->own, count);

	CHECK(count < 8 ? got < 0 && errno == EINVAL : got == 8, "read(%zu) returned %zd", count,
	      got);
	CHECK(!word || GMM_SLOT_INDEX(word) == slot, "slot %d is %#lx", (int)slot, (long)word);
	CHECK(client_ring(c, random_u64(a)) < c->info.max_ranges, "the ring names no slot");
	poll(&event, 1, 0);
	CHECK(!(event.revents & ~POLLIN), "poll() returned %#x", event.revents);
	if (!random_below(a, 8))
		CHECK(client_figure(c, "gmm-ranges:") >= 0, "fdinfo has no ranges");
	a->round->stats->others++;
}

void map_table_again(const struct client *c)
{
	MUST(mmap(c->table, c->info.table_size, PROT_READ, MAP_SHARED | MAP_FIXED, c->fd, 0) ==
	     c->table);
}

/* The old context ends in whichever thread is the last to use it. */
void step_reopen(struct worker *a)
{
	const struct client *c = any_context(a);
	int fd = open(DEVICE, O_RDWR);

	MUST(fd >= 0 && dup2(fd, c->fd) == c->fd && !close(fd));
	map_table_again(c);
	a->round->stats->others++;
}
