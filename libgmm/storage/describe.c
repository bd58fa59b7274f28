// SPDX-License-Identifier: MIT
/* Describes a storage in error messages. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "storage/id.h"

static const char *const reasons[] = {
	[STALE_NONE] = "is being freed",
	[STALE_FREED] = "was freed",
	[STALE_UNMAPPED] = "went stale when its memory was unmapped",
	[STALE_REPLACED] = "went stale when its pages were discarded or replaced",
	[STALE_DISTURBED] = "went stale on an event that cannot be verified without a pin",
	[STALE_RELEASED] = "went stale when its device memory was freed or remapped",
	[STALE_ORPHANED] = "went stale when the storage that contains it was freed",
	[STALE_MODIFIED] = "went stale when the file that it maps was written to",
};

/* Closing a context frees its ids. Caller holds the slot's lock. */
static bool is_foreign(const struct gmm *gmm, const struct storage *s, gmm_id id)
{
	return s->id == id && s->gmm && s->gmm != gmm && !(s->state & STORAGE_FREED);
}

bool id_is_foreign(const struct gmm *gmm, gmm_id id)
{
	struct storage *s = id_slot(id);
	bool foreign;

	if (!s)
		return false;
	spin_lock(&s->lock);
	foreign = is_foreign(gmm, s, id);
	spin_unlock(&s->lock);
	return foreign;
}

/* Writes the name to @buf, and returns the text for why the id is not valid. */
static const char *describe(struct gmm *gmm, gmm_id id, char buf[STORAGE_TEXT_MAX])
{
	const char *reason = "never existed";
	struct storage *s = id_slot(id);
	char *at = buf + sprintf(buf, "storage %#" PRIx64, id);

	if (!id)
		return "is not a valid id";
	if (id_is_scratch(id))
		return "is scratch, which is valid only as an operand in the capture that created it";
	if (!s || id < ID_GENERATION)
		return reason;

	spin_lock(&s->lock);
	if (s->id > id) {
		reason = reasons[STALE_FREED];
	} else if (s->id == id && !s->gmm) {
		reason = "belonged to another context, which has been closed";
	} else if (s->id == id) {
		reason = reasons[s->stale];
		if (is_foreign(gmm, s, id))
			reason = "belongs to another context; use that one, or adopt its address";
		if (s->labels.label)
			at += sprintf(at, " \"%.160s\"", s->labels.label);
		if (s->labels.origin)
			sprintf(at, " (from %.200s)", s->labels.origin);
	}
	spin_unlock(&s->lock);
	return reason;
}

const char *storage_format_name(struct gmm *gmm, gmm_id id, char buf[STORAGE_TEXT_MAX])
{
	describe(gmm, id, buf);
	return buf;
}

const char *storage_format_state(struct gmm *gmm, gmm_id id, char buf[STORAGE_TEXT_MAX])
{
	const char *reason = describe(gmm, id, buf);
	size_t length = strlen(buf);

	snprintf(buf + length, STORAGE_TEXT_MAX - length, " %s", reason);
	return buf;
}
