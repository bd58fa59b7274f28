/* SPDX-License-Identifier: MIT */
/*
 * A use declares that the application's own work on a stream accesses a storage, like PyTorch's
 * record_stream(). When the storage is freed, each use becomes a fence or a submission at the
 * stream's tail. The submission is allocated in advance, because freeing must not fail.
 */
#ifndef STREAM_USE_H
#define STREAM_USE_H

#include "stream/stream.h"

struct use {
	struct submission submission; /* first, so that retiring it frees the use */
	struct use *next;
	struct gmm_stream *stream;
	uint64_t serial; /* of its context, which may have closed if it is not the storage's */
	uint64_t generation; /* the stream's: destroying it waited for all its work */
};

int use_create(struct gmm_stream *stream, struct use **out);
/* Takes ownership of @use. Returns false if @s, which is held and has no parent, was freed. */
bool use_attach(struct storage *s, struct use *use);

/* Returns whether the held storage @s is declared on @stream. */
bool use_is_declared(struct storage *s, const struct gmm_stream *stream);
/* Returns whether the memory of @s, under any id, is declared on @stream and has been touched. */
bool use_may_write(struct storage *s, const struct gmm_stream *stream);

/* Waits, where it can, for the streams of its own context that a held storage is declared on. */
void use_wait_all(struct storage *s);

/* Returns -EBUSY if one of the streams cannot be waited for now. */
int use_check_all(const struct use *uses);
/* Takes ownership of the uses of a storage that is being freed. */
void use_retire_all(struct storage *s, struct use *uses);
void use_free_all(struct use *uses);

#endif /* STREAM_USE_H */
