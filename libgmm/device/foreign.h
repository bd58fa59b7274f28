/* SPDX-License-Identifier: MIT */
/*
 * A *foreign* graph is a CUDA graph that other code captured. This is its full description in plain
 * memory, read from the driver's graph or from a file. It is enough to rebuild the graph, unless a
 * node has @unsupported set.
 */
#ifndef DEVICE_FOREIGN_H
#define DEVICE_FOREIGN_H

#include "core/util.h"
#include "core/vec.h"

#define FOREIGN_ARGS_MAX 32768
#define EDGE_DATA_SIZE 8
#define ATTRIBUTE_SIZE 64

/* The node attribute for an access policy window, whose value starts with an address. */
#define ATTRIBUTE_WINDOW 1

/* An attribute of a function or a node. @id is the driver's, and @value is padded with zeroes. */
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
	bool has_globals; /* has variables that the host may have written */
};

struct foreign_function {
	char *name;
	void *function, *kernel; /* the CUfunction, and the CUkernel or NULL */
	struct foreign_image image; /* set if the function was loaded from a file */
	VEC(struct foreign_param) params;
	attribute_vec attributes;
	attribute_vec node_defaults; /* the backend's cache of a new node's attributes */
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
	unsigned char data[EDGE_DATA_SIZE]; /* CUgraphEdgeData; zeroes for an ordinary edge */
};

struct foreign_pointer {
	uint64_t addr;
	bool on_host;
	uint64_t generation; /* changes when the address may refer to other memory */
};

struct foreign_operand {
	struct foreign_pointer captured;
	struct foreign_pointer wanted; /* for the next batch that is prepared */
	struct foreign_pointer set; /* what the driver's node has now */
	uint64_t pitch, rows; /* bytes in a row, and rows in a layer */
};

struct foreign_node {
	enum foreign_kind kind;
	const char *unsupported; /* a description of the node if it cannot be rebuilt, else NULL */
	void *handle;
	void *original; /* from find_originals(); NULL inside a child graph */
	VEC(struct foreign_edge) after; /* edges from earlier nodes, in ascending order */

	/* For a kernel node. */
	size_t function;
	uint32_t grid[3], block[3], shared;
	bool packed; /* the driver had its arguments as one buffer */
	char *args;
	size_t args_size;
	attribute_vec attributes; /* only those that are not zero */

	/* For a copy or a memset. Operand 0 is the destination, and operand 1 a copy's source. */
	struct foreign_operand operands[2];
	uint64_t width, height, depth; /* in bytes, rows and layers */
	uint32_t value, element_size;
};

struct foreign {
	VEC(struct foreign_function) functions;
	VEC(struct foreign_node) nodes;

	/* Set by the backend. */
	void *graph;
	bool borrowed; /* @graph could not be cloned, so it is the caller's and is never changed */
	bool changed; /* @graph has changed since it was instantiated */
	bool allocates; /* has an allocation node */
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

/* Returns the bytes from an operand's start to its end, or UINT64_MAX on overflow. */
uint64_t foreign_extent(const struct foreign_node *node, const struct foreign_operand *operand);
/* Whether @node is a copy whose operands' first rows overlap, so that its result is undefined. */
bool foreign_copies_onto_itself(const struct foreign_node *node);
const struct foreign_attribute *foreign_find_attribute(const attribute_vec *attributes,
						       uint32_t id);

#define NODE_NAME_MAX 512
#define KERNEL_NAME_QUOTED 450 /* longer names are truncated */
/* Formats a node's name for messages, such as: node 3 (kernel "gemm") */
const char *foreign_node_name(const struct foreign *foreign, size_t index, char buf[NODE_NAME_MAX]);
#define node_name(foreign, index) foreign_node_name(foreign, index, (char[NODE_NAME_MAX]){})

void foreign_release(struct device *device, struct foreign *foreign);

#endif /* DEVICE_FOREIGN_H */
