/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Memory. A block is physical memory of one device, and a region is the addresses at which
 * one appears: an allocation from cuMemAlloc(), or a mapping inside a reservation.
 */
#ifndef MEMORY_H
#define MEMORY_H

#include "driver.h"

/* region.c: access rights and page protection of device memory. */

/* A copy may use another device's memory, with that device's access rights. */
#define AS_OWNER (-1)

struct block {
	CUdevice device;
	uint64_t id;
	size_t size;
	/* The rest is for blocks from cuMemCreate(). */
	struct block *next;
	void *backing;
	void *handle;
	size_t handle_refs;
	size_t mappings;
	int fd; /* of the backing if it is exportable, else -1 */
	bool imported, rdma;
	bool touched[];
};

struct region {
	struct range range;
	struct range pages; /* the whole block */
	struct block *block;
	CUcontext context; /* NULL for a mapping */
	uint64_t buffer_id;
	uint64_t created_at; /* by memory_tick() */
	CUmemAccess_flags access[MAX_DEVICES];
	struct range unprotected;
	struct region *next_unprotected;
};

extern struct ranges regions;

uint64_t memory_tick(void);
struct block *block_new(CUdevice device, size_t size);
void block_free(struct block *block);
/* Keeps junk from being written to a block whose contents another process shares. */
void block_touch(struct block *block);
struct region *region_new(struct block *block, uintptr_t first_page, struct range range);
void region_free(struct region *region);
struct region *region_at(uintptr_t address);
bool memory_is_device(uintptr_t address);
bool memory_allows(uintptr_t start, size_t size, CUdevice device, bool written);
bool memory_remapped(uintptr_t start, size_t size, uint64_t since);
bool memory_unprotect(uintptr_t start, size_t size, CUdevice device, bool written);
void memory_protect(void);

/* allocation.c, reservation.c and mapping.c */

struct reservation {
	struct range range;
	uint64_t first_id; /* each granule has a buffer id, counting from this */
};

bool arena_contains(uintptr_t address);
void allocation_free_all(CUcontext context);
uintptr_t address_space_take(size_t size, size_t alignment);
void address_space_clear(uintptr_t start, size_t size);
uint64_t buffer_ids_take(size_t count);
const struct reservation *reservation_at(uintptr_t address);
CUresult vmm_check(void);
void reservation_free_all(void);
void mapping_free_all(void);
struct block *mapping_block(CUmemGenericAllocationHandle handle);
/* Backs a block with @fd, or with anonymous memory if that is -1. Takes ownership of both. */
CUresult mapping_add_block(struct block *block, int fd, CUmemGenericAllocationHandle *out);

/* pin.c: access to pinned pages, even after their address has been remapped. */

struct pin;

int pin_create(uintptr_t start, uintptr_t end, struct pin **out);
void pin_destroy(struct pin *pin);
void pin_copy(const struct pin *to_pin, uintptr_t to, const struct pin *from_pin, uintptr_t from,
	      size_t size);

/* registration.c: pinned host memory, whether the client's or from cuMemHostAlloc(). */

/* Set in the device's address for registered memory, so that the host cannot use it. */
#define ALIAS (1ULL << 54)

struct registration {
	struct range range;
	struct pin *pin; /* NULL if it is unbound */
	CUcontext context;
	uint64_t buffer_id;
	uint64_t block_id;
	bool read_only;
	bool portable;
	bool allocated;
	bool write_combined;
};

const struct registration *registration_find(uintptr_t start, size_t size);
uintptr_t registration_alias(const struct registration *registration, uintptr_t address);
uintptr_t registration_unalias(uintptr_t address);
void registration_free_all(CUcontext context);

static inline bool registration_valid_in(const struct registration *registration, CUcontext context)
{
	return registration->portable || registration->allocated ||
	       registration->context == context;
}

#endif /* MEMORY_H */
