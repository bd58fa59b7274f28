/* SPDX-License-Identifier: MIT */
/*
 * A *use* is a caller's word that its own work on a stream reaches a storage.
 * When the storage is freed, each becomes a stamp or a flight at the stream's
 * tail. The flight is allocated ahead, because freeing must not fail for memory.
 */
#ifndef STREAM_USE_H
#define STREAM_USE_H

#include "stream/stream.h"

struct use {
	struct submission submission; /* first, so that landing frees the use */
	struct use *next;
	struct gmm_stream *stream;
	uint64_t serial; /* of its context, which may have closed if it is not the storage's */
	uint64_t generation; /* the stream's: destroying it waited for all its work */
};

int use_create(struct gmm_stream *stream, struct use **out);
/* Takes @use over. False if @s, which is held and has no parent, has been freed. */
bool use_attach(struct storage *s, struct use *use);

/* @s is held. */
bool use_is_declared(struct storage *s, const struct gmm_stream *stream);
/* Whether its memory, under any id, is both declared on @stream and has been touched. */
bool use_may_write(struct storage *s, const struct gmm_stream *stream);

/* Waits, where it can, for the streams of its own context that a held storage is declared on. */
void use_wait_all(struct storage *s);

/* -EBUSY if one of the streams cannot be waited for now. */
int use_check_all(const struct use *uses);
/* Takes over the uses of a storage that is being freed. */
void use_retire_all(struct storage *s, struct use *uses);
void use_free_all(struct use *uses);

#endif /* STREAM_USE_H */
