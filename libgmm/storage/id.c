// SPDX-License-Identifier: MIT
#include "core/table_alloc.h"
#include "storage/id.h"

struct storage *_Atomic id_chunks[ID_CHUNKS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the variables below */
static struct list free_slots = { &free_slots, &free_slots };
static void *allocations[ID_CHUNKS]; /* inherited ones too, or leak checkers would miss them */
static uint64_t next_index = 1;

DEFINE_FORK_LOCK(lock)

/*
 * The child starts a new chunk and forgets the others. Its parent's ids then miss in the table, so
 * gmm_check() needs no test for a fork on its fast path.
 */
static void in_child(void)
{
	next_index = align_up(next_index, ID_CHUNK_SLOTS);
	for (size_t i = 0; i < next_index / ID_CHUNK_SLOTS; i++)
		store_relaxed(&id_chunks[i], NULL);
	list_init(&free_slots);
	pthread_mutex_unlock(&lock);
}

int id_init(void)
{
	return pthread_atfork(fork_prepare, fork_parent, in_child);
}

static struct storage *add_chunk(size_t index)
{
	struct storage *chunk =
		table_alloc_zeroed(ID_CHUNK_SLOTS * sizeof(*chunk), &allocations[index]);

	/* Otherwise id 0 would match the 0 that means "dead". */
	if (chunk && !index)
		chunk[0].live = UINT64_MAX;
	store_release(&id_chunks[index], chunk);
	return chunk;
}

static int alloc_new_slot(struct storage **out)
{
	size_t index = next_index / ID_CHUNK_SLOTS;
	struct storage *chunk, *s;

	if (next_index == ID_GENERATION)
		return fail(-ENOMEM, "a process can have at most %lu storages at once",
			    ID_GENERATION - 1);
	chunk = load_relaxed(&id_chunks[index]);
	if (!chunk)
		chunk = add_chunk(index);
	if (!chunk)
		return no_memory();

	s = *out = chunk + next_index % ID_CHUNK_SLOTS;
	spin_lock(&s->lock);
	s->id = s->index = next_index++;
	list_init(&s->observers);
	spin_unlock(&s->lock);
	return 0;
}

int id_alloc_slot(struct storage **out)
{
	int ret = 0;

	pthread_mutex_lock(&lock);
	*out = list_pop(&free_slots, struct storage, link);
	if (!*out)
		ret = alloc_new_slot(out);
	pthread_mutex_unlock(&lock);
	return ret;
}

void id_free_slot(struct storage *s)
{
	if (id_exhausted(s))
		return;
	pthread_mutex_lock(&lock);
	list_add(&s->link, &free_slots);
	pthread_mutex_unlock(&lock);
}

static void forget(struct gmm *gmm, struct storage *s, void (*free_uses)(struct use *uses))
{
	struct storage_labels labels = {};
	struct use *uses = NULL;
	bool in_use = false;

	/* A slot that @gmm has freed may be taken by another context at any moment. */
	spin_lock(&s->lock);
	if (s->gmm == gmm) {
		labels = s->labels;
		s->labels = (struct storage_labels){};
		in_use = s->holds || (s->state & STORAGE_IDLE);
		uses = s->state & STORAGE_DECLARED ? s->uses : NULL;
		s->holds = 0;
		s->state = STORAGE_FREED;
		list_init(&s->observers);
		s->live = 0;
		s->gmm = NULL;
	}
	spin_unlock(&s->lock);
	storage_labels_release(&labels);
	free_uses(uses);
	if (in_use && s->backing->close)
		s->backing->close(s);
	if (in_use)
		id_free_slot(s);
}

struct storage *id_next_slot(const struct gmm *gmm, const struct storage *previous)
{
	uint64_t end;

	pthread_mutex_lock(&lock);
	end = next_index;
	pthread_mutex_unlock(&lock);

	for (uint64_t index = previous ? previous->index + 1 : 1; index < end; index++) {
		struct storage *s = id_slot(index);

		if (s && load_relaxed(&s->gmm) == gmm)
			return s;
	}
	return NULL;
}

void id_forget(struct gmm *gmm, void (*free_uses)(struct use *uses))
{
	for (struct storage *s = NULL; (s = id_next_slot(gmm, s));)
		forget(gmm, s, free_uses);
}

gmm_id id_for_scratch(enum gmm_place place)
{
	static _Atomic uint64_t made;

	return (2 * ++made + (place == GMM_DEVICE)) * ID_GENERATION;
}
