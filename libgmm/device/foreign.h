/* SPDX-License-Identifier: MIT */
/*
 * A *foreign* graph is one that other code captured. This is all that can be known
 * of it, in plain memory: read from the driver's graph or from a file, and enough
 * to build it again unless a node has a @flaw.
 */
#ifndef DEVICE_FOREIGN_H
#define DEVICE_FOREIGN_H

#include "core/util.h"
#include "core/vec.h"

#define FOREIGN_ARGS_MAX 32768
#define EDGE_DATA_SIZE 8
#define ATTRIBUTE_SIZE 64

/* The attribute of a node that starts with an address. */
#define ATTRIBUTE_WINDOW 1

/* Of a function or of a node, by the driver's own numbers. Bytes that it lacks are zero. */
struct foreign_attribute {
	uint32_t id;
	unsigned char value[ATTRIBUTE_SIZE] __attribute__((aligned(8)));
};

typedef VEC(struct foreign_attribute) attribute_vec;

struct foreign_param {
	size_t offset, size;
};

struct foreign_image {
	const void *bytes;
	size_t size;
	bool has_globals; /* that the host may have written */
};

struct foreign_function {
	char *name;
	void *function, *kernel; /* the driver's two kinds of handle; the second may be NULL */
	struct foreign_image image; /* if it came out of a file */
	VEC(struct foreign_param) params;
	attribute_vec attributes;
	attribute_vec node_defaults; /* the backend's: what a new node of it has */
};

enum foreign_kind {
	FOREIGN_EMPTY,
	FOREIGN_KERNEL,
	FOREIGN_COPY,
	FOREIGN_MEMSET,
	FOREIGN_OTHER,
};

struct foreign_edge {
	size_t from;
	unsigned char data[EDGE_DATA_SIZE]; /* zeroes in an ordinary one */
};

struct foreign_pointer {
	uint64_t addr;
	bool on_host;
	uint64_t tenant; /* changes when other memory may have come to this address */
};

struct foreign_operand {
	struct foreign_pointer captured;
	struct foreign_pointer wanted; /* by the next batch that is prepared */
	struct foreign_pointer set; /* in the driver's node */
	uint64_t pitch, rows; /* bytes in a row, and rows in a layer */
};

struct foreign_node {
	enum foreign_kind kind;
	const char *flaw; /* what it is, if that cannot be restored */
	void *handle;
	void *original; /* from find_originals(); NULL inside a child graph */
	VEC(struct foreign_edge) after; /* from earlier nodes, rising */

	/* A kernel's. */
	size_t function;
	uint32_t grid[3], block[3], shared;
	bool packed; /* the driver had its arguments as one buffer */
	char *args;
	size_t args_size;
	attribute_vec attributes; /* those that are not zero */

	/* A copy has a destination and a source, and a memset the first alone. */
	struct foreign_operand operands[2];
	uint64_t width, height, depth; /* in bytes, rows and layers */
	uint32_t value, element_size;
};

struct foreign {
	VEC(struct foreign_function) functions;
	VEC(struct foreign_node) nodes;

	/* The backend's. */
	void *graph;
	bool borrowed; /* it cannot be cloned, so it is the caller's and is never changed */
	bool changed; /* since the executable was made of it */
	bool allocates;
};

static inline size_t foreign_nr_operands(const struct foreign_node *node)
{
	return node->kind == FOREIGN_COPY ? 2 : node->kind == FOREIGN_MEMSET;
}

static inline void foreign_operand_place(struct foreign_operand *operand, uint64_t addr,
					 bool on_host)
{
	operand->captured = (struct foreign_pointer){ addr, on_host };
	operand->wanted = operand->set = operand->captured;
}

struct device;

/* From an operand's first byte to the end of its last; UINT64_MAX if that overflows. */
uint64_t foreign_extent(const struct foreign_node *node, const struct foreign_operand *operand);
/* Whether its operands' first rows overlap, which leaves the result undefined. */
bool foreign_copies_onto_itself(const struct foreign_node *node);
const struct foreign_attribute *attribute_find(const attribute_vec *attributes, uint32_t id);

/* Such as: node 3 (kernel "gemm") */
#define NODE_NAME_MAX 512
#define KERNEL_NAME_QUOTED 450 /* the rest is cut off */
const char *foreign_node_name(const struct foreign *foreign, size_t index, char buf[NODE_NAME_MAX]);
#define node_name(foreign, index) foreign_node_name(foreign, index, (char[NODE_NAME_MAX]){})

void foreign_release(struct device *device, struct foreign *foreign);

#endif /* DEVICE_FOREIGN_H */
