// SPDX-License-Identifier: GPL-2.0
/*
 * Reads kernels' names and parameters out of an uncompressed fatbin. NVIDIA documents
 * none of these layouts; they are what nvcc is seen to write. As in the driver, the
 * fatbin's own header is the only word on its size.
 */
#include <elf.h>
#include <string.h>

#include "work.h"

#define FATBIN_MAGIC "\x50\xed\x55\xba"
#define INFO_PREFIX ".nv.info."

struct fatbin_header {
	uint32_t magic;
	uint16_t version;
	uint16_t header_size;
	uint64_t size;
};

struct fatbin_entry {
	uint16_t kind;
	uint16_t version;
	uint32_t header_size;
	uint64_t size;
	uint32_t unknown[3];
	uint32_t arch;
};

enum {
	ENTRY_PTX = 1,
	ENTRY_CUBIN = 2,
};

/* A kernel's info section is a run of these. In one format, @value bytes follow. */
struct info_record {
	uint8_t format;
	uint8_t attribute;
	uint16_t value;
};

struct info_param {
	uint32_t unknown;
	uint16_t ordinal;
	uint16_t offset;
	uint32_t size; /* in the top 14 bits, or for a large parameter list the low 16 */
};

enum {
	FORMAT_SIZED = 4,
	ATTRIBUTE_PARAM = 0x17,
	ATTRIBUTE_LARGE_PARAM = 0x45,
};

struct bytes {
	const char *data;
	size_t size;
};

static bool slice(struct bytes from, size_t offset, size_t size, struct bytes *out)
{
	if (offset > from.size || size > from.size - offset)
		return false;
	*out = (struct bytes){ from.data + offset, size };
	return true;
}

static bool fetch(struct bytes from, size_t offset, void *out, size_t size)
{
	struct bytes part;

	if (!slice(from, offset, size, &part))
		return false;
	memcpy(out, part.data, size);
	return true;
}

static void add_param(struct function *function, const struct info_param *info, bool large)
{
	while (function->param_count <= info->ordinal) {
		function->params =
			xgrow(function->params, function->param_count, sizeof(struct param));
		function->params[function->param_count++] = (struct param){};
	}
	function->params[info->ordinal] = (struct param){
		.offset = info->offset,
		.size = large ? info->size & 0xffff : info->size >> 18,
	};
}

static bool parse_params(struct bytes info, struct function *function)
{
	for (size_t at = 0; at < info.size;) {
		struct info_record record;
		struct info_param param;
		struct bytes body;

		if (!fetch(info, at, &record, sizeof(record)) ||
		    !slice(info, at + sizeof(record),
			   record.format == FORMAT_SIZED ? record.value : 0, &body))
			return false;
		at += sizeof(record) + body.size;

		if (record.attribute != ATTRIBUTE_PARAM &&
		    record.attribute != ATTRIBUTE_LARGE_PARAM)
			continue;
		if (!fetch(body, 0, &param, sizeof(param)))
			return false;
		add_param(function, &param, record.attribute == ATTRIBUTE_LARGE_PARAM);
	}
	return true;
}

static bool get_section(struct bytes cubin, const Elf64_Ehdr *elf, size_t index, Elf64_Shdr *header,
			struct bytes *body)
{
	return fetch(cubin, elf->e_shoff + index * sizeof(*header), header, sizeof(*header)) &&
	       slice(cubin, header->sh_offset, header->sh_type == SHT_NOBITS ? 0 : header->sh_size,
		     body);
}

static bool parse_cubin(struct bytes cubin, struct function **functions)
{
	struct bytes names, body;
	Elf64_Shdr section;
	Elf64_Ehdr elf;

	if (!fetch(cubin, 0, &elf, sizeof(elf)) || memcmp(elf.e_ident, ELFMAG, SELFMAG) != 0 ||
	    elf.e_ident[EI_CLASS] != ELFCLASS64 || elf.e_machine != EM_CUDA ||
	    !get_section(cubin, &elf, elf.e_shstrndx, &section, &names) || !names.size ||
	    names.data[names.size - 1])
		return false;

	for (size_t i = 0; i < elf.e_shnum; i++) {
		struct function *function;
		const char *name;

		if (!get_section(cubin, &elf, i, &section, &body) || section.sh_name >= names.size)
			return false;
		name = names.data + section.sh_name;
		if (strncmp(name, INFO_PREFIX, strlen(INFO_PREFIX)) != 0)
			continue;

		function = xcalloc(sizeof(*function));
		function->name = xstrdup(name + strlen(INFO_PREFIX));
		function->next = *functions;
		*functions = function;
		if (!parse_params(body, function))
			return false;
	}
	return true;
}

/* Where a driver would compile the PTX, any cubin from the same source describes it. */
static CUresult choose_cubin(struct bytes entries, struct bytes *cubin)
{
	bool native = false, ptx = false;

	for (size_t at = 0; at < entries.size;) {
		struct fatbin_entry entry;
		struct bytes body;

		if (!fetch(entries, at, &entry, sizeof(entry)) ||
		    entry.header_size < sizeof(entry) ||
		    !slice(entries, at + entry.header_size, entry.size, &body))
			return CUDA_ERROR_INVALID_IMAGE;
		at += entry.header_size + entry.size;

		if (entry.kind == ENTRY_PTX && entry.arch <= COMPUTE_CAPABILITY)
			ptx = true;
		if (entry.kind == ENTRY_CUBIN && !native) {
			*cubin = body;
			native = entry.arch == COMPUTE_CAPABILITY;
		}
	}
	if (!native && !ptx)
		return CUDA_ERROR_NO_BINARY_FOR_GPU;
	return cubin->data ? CUDA_SUCCESS : CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
}

/* The caller frees what is put on @functions, even if this fails. */
CUresult image_parse(const void *image, struct function **functions)
{
	struct fatbin_header header;
	struct bytes cubin = {};
	CUresult result;

	/* Junk may be a string that is shorter than the magic. */
	if (strncmp(image, FATBIN_MAGIC, strlen(FATBIN_MAGIC)) != 0)
		return CUDA_ERROR_INVALID_IMAGE;
	memcpy(&header, image, sizeof(header));
	if (header.version != 1 || header.header_size != sizeof(header))
		return CUDA_ERROR_INVALID_IMAGE;

	result = choose_cubin((struct bytes){ (const char *)image + sizeof(header), header.size },
			      &cubin);
	if (result)
		return result;
	return parse_cubin(cubin, functions) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}
