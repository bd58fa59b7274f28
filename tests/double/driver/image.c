// SPDX-License-Identifier: GPL-2.0
/*
 * Parses kernel names and parameters from a cubin or a fatbin. NVIDIA documents none of these
 * layouts; they are what nvcc is seen to write. As in the driver, an image's size is known only
 * from its own headers.
 */
#include <elf.h>
#include <fatbinary_section.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "work.h"

#define FATBIN_MAGIC "\x50\xed\x55\xba"
#define WRAPPER_MAGIC "\xb1\x43\x62\x46"
#define ZSTD_MAGIC "\x28\xb5\x2f\xfd"
#define INFO_PREFIX ".nv.info."
#define MAX_CUBIN (1024 * MIB)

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

/* A kernel's info section is a sequence of these. With FORMAT_SIZED, @value bytes follow. */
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

static void add_param(struct kernel *kernel, const struct info_param *info, bool large)
{
	while (kernel->param_count <= info->ordinal) {
		kernel->params = xgrow(kernel->params, kernel->param_count, sizeof(struct param));
		kernel->params[kernel->param_count++] = (struct param){};
	}
	kernel->params[info->ordinal] = (struct param){
		.offset = info->offset,
		.size = large ? info->size & 0xffff : info->size >> 18,
	};
}

static bool parse_params(struct bytes info, struct kernel *kernel)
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
		add_param(kernel, &param, record.attribute == ATTRIBUTE_LARGE_PARAM);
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

static bool parse_cubin(struct bytes cubin, struct kernel **kernels)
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
		struct kernel *kernel;
		const char *name;

		if (!get_section(cubin, &elf, i, &section, &body) || section.sh_name >= names.size)
			return false;
		name = names.data + section.sh_name;
		if (strncmp(name, INFO_PREFIX, strlen(INFO_PREFIX)) != 0)
			continue;

		kernel = xcalloc(sizeof(*kernel));
		kernel->name = xstrdup(name + strlen(INFO_PREFIX));
		kernel->next = *kernels;
		*kernels = kernel;
		if (!parse_params(body, kernel))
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

/* A bare cubin's program headers come last, and a driver needs them. */
static CUresult check_cubin(struct bytes cubin)
{
	Elf64_Phdr last;
	Elf64_Ehdr elf;

	if (!fetch(cubin, 0, &elf, sizeof(elf)) || elf.e_machine != EM_CUDA || !elf.e_phnum ||
	    !fetch(cubin, elf.e_phoff + (elf.e_phnum - 1U) * sizeof(last), &last, sizeof(last)) ||
	    !last.p_type)
		return CUDA_ERROR_INVALID_IMAGE;
	if ((uint8_t)(elf.e_flags >> (elf.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0)) !=
	    COMPUTE_CAPABILITY)
		return CUDA_ERROR_NO_BINARY_FOR_GPU;
	return CUDA_SUCCESS;
}

/* Uses strncmp(), since an invalid image may be a string shorter than the magic. */
static bool starts_with(const char *image, const char *magic)
{
	return !strncmp(image, magic, strlen(magic));
}

static CUresult find_cubin(struct bytes image, struct bytes *cubin)
{
	struct fatbin_header header;
	struct bytes entries;

	if (starts_with(image.data, ELFMAG)) {
		*cubin = image;
		return check_cubin(image);
	}
	if (!starts_with(image.data, FATBIN_MAGIC))
		return strstr(image.data, ".target sm_") ? CUDA_ERROR_JIT_COMPILER_NOT_FOUND :
							   CUDA_ERROR_INVALID_IMAGE;
	if (!fetch(image, 0, &header, sizeof(header)) || header.version != 1 ||
	    header.header_size != sizeof(header) ||
	    !slice(image, sizeof(header), header.size, &entries))
		return CUDA_ERROR_INVALID_IMAGE;
	return choose_cubin(entries, cubin);
}

void kernels_free(struct kernel *kernels)
{
	while (kernels) {
		struct kernel *next = kernels->next;

		free(kernels->params);
		free(kernels->name);
		free(kernels);
		kernels = next;
	}
}

/* Replaces @cubin if it is compressed with Zstandard, and returns what must then be freed. */
static void *decompress(struct bytes *cubin)
{
	unsigned long long size;
	size_t packed;
	char *data;

	if (cubin->size < strlen(ZSTD_MAGIC) || !starts_with(cubin->data, ZSTD_MAGIC))
		return NULL;
	/* An entry has padding after its frame. */
	packed = ZSTD_findFrameCompressedSize(cubin->data, cubin->size);
	size = ZSTD_getFrameContentSize(cubin->data, cubin->size);
	if (ZSTD_isError(packed) || !size || size > MAX_CUBIN)
		return NULL;
	data = xcalloc(size);
	if (ZSTD_decompress(data, size, cubin->data, packed) == size)
		*cubin = (struct bytes){ data, size };
	return data;
}

static CUresult parse(struct bytes image, struct kernel **kernels)
{
	struct bytes cubin = {};
	CUresult result = find_cubin(image, &cubin);
	void *decompressed = result ? NULL : decompress(&cubin);

	*kernels = NULL;
	if (!result && !parse_cubin(cubin, kernels)) {
		kernels_free(*kernels);
		result = CUDA_ERROR_INVALID_IMAGE;
	}
	free(decompressed);
	return result;
}

CUresult image_parse(const void *image, struct kernel **kernels)
{
	if (image && starts_with(image, WRAPPER_MAGIC))
		image = ((const __fatBinC_Wrapper_t *)image)->data;
	return image ? parse((struct bytes){ image, PTRDIFF_MAX }, kernels) :
		       CUDA_ERROR_INVALID_VALUE;
}

CUresult image_parse_file(const char *path, struct kernel **kernels)
{
	FILE *file = path ? fopen(path, "re") : NULL;
	CUresult result;
	size_t size = 0;
	char *data = NULL;
	int byte;

	if (!file)
		return path ? CUDA_ERROR_FILE_NOT_FOUND : CUDA_ERROR_INVALID_VALUE;
	do {
		byte = getc(file);
		data = xgrow(data, size, 1);
		data[size++] = (char)(byte == EOF ? 0 : byte);
	} while (byte != EOF);
	fclose(file);
	result = parse((struct bytes){ data, size - 1 }, kernels);
	free(data);
	return result;
}

/* Validates JIT options. Nothing is compiled, so they have no other effect. */
CUresult image_check_options(unsigned int count, const CUjit_option *options, void **values)
{
	for (unsigned int i = 0; i < count; i++)
		if (!options || !values || options[i] >= CU_JIT_NUM_OPTIONS)
			return CUDA_ERROR_INVALID_VALUE;
	return CUDA_SUCCESS;
}
