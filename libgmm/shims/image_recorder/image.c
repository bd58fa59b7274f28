// SPDX-License-Identifier: MIT
/*
 * Finds the size of an image, and copies it. The driver's calls take no size, so it comes from the
 * image's own headers. They are read only after the driver has accepted them, and may be unaligned.
 */
#include <elf.h>
#include <errno.h>
#include <fatbinary_section.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "internal.h"

#define FATBIN_MAGIC "\x50\xed\x55\xba"
#define WRAPPER_MAGIC "\xb1\x43\x62\x46"

struct fatbin_header {
	uint32_t magic;
	uint16_t version;
	uint16_t header_size;
	uint64_t payload_size;
};

/* In relocatable code, these take the place of SHT_NOBITS. */
enum {
	SECTION_GLOBAL = SHT_LOPROC + 7,
	SECTION_LOCAL = SHT_LOPROC + 9,
	SECTION_SHARED = SHT_LOPROC + 10,
};

static bool starts_with(const void *bytes, const char *magic)
{
	return !strncmp(bytes, magic, strlen(magic));
}

static size_t fatbin_size(const void *bytes)
{
	struct fatbin_header header;

	memcpy(&header, bytes, sizeof(header));
	return header.version == 1 ? header.header_size + header.payload_size : 0;
}

static Elf64_Shdr section_at(const char *bytes, const Elf64_Ehdr *elf, size_t index)
{
	Elf64_Shdr section;

	memcpy(&section, bytes + elf->e_shoff + index * elf->e_shentsize, sizeof(section));
	return section;
}

static bool has_file_data(const Elf64_Shdr *section)
{
	return section->sh_type != SHT_NOBITS && section->sh_type != SECTION_GLOBAL &&
	       section->sh_type != SECTION_LOCAL && section->sh_type != SECTION_SHARED;
}

static size_t cubin_size(const void *bytes)
{
	size_t count, size;
	Elf64_Ehdr elf;

	memcpy(&elf, bytes, sizeof(elf));
	if (elf.e_ident[EI_CLASS] != ELFCLASS64 || elf.e_machine != EM_CUDA || !elf.e_shoff ||
	    elf.e_phnum == PN_XNUM)
		return 0;
	count = elf.e_shnum ?: section_at(bytes, &elf, 0).sh_size;
	size = MAX(elf.e_shoff + count * elf.e_shentsize,
		   elf.e_phoff + (size_t)elf.e_phnum * elf.e_phentsize);

	/* A section that starts before the table ends before it, whatever size it claims. */
	for (size_t i = 1; i < count; i++) {
		Elf64_Shdr section = section_at(bytes, &elf, i);

		if (section.sh_offset > elf.e_shoff && has_file_data(&section))
			size = MAX(size, section.sh_offset + section.sh_size);
	}
	return size;
}

/* A newer driver may accept a format that is not fatbin, cubin or PTX. */
static size_t ptx_size(const char *text)
{
	return strstr(text, ".version") ? strlen(text) + 1 : 0;
}

static size_t image_size(const void *bytes)
{
	if (starts_with(bytes, FATBIN_MAGIC))
		return fatbin_size(bytes);
	return starts_with(bytes, ELFMAG) ? cubin_size(bytes) : ptx_size(bytes);
}

/* The runtime's other kind of wrapper lists further fatbins, which the driver may link. */
static const void *unwrap(const void *code)
{
	__fatBinC_Wrapper_t wrapper;

	if (!starts_with(code, WRAPPER_MAGIC))
		return code;
	memcpy(&wrapper, code, sizeof(wrapper));
	return wrapper.version == FATBINC_VERSION ? wrapper.data : NULL;
}

/*
 * An image is @preserved if the caller has promised to keep it until the unload. It is not copied.
 */
struct image image_from_memory(const void *code, bool preserved)
{
	const void *bytes = unwrap(code);
	size_t size = bytes ? image_size(bytes) : 0;
	void *copy;

	if (!size)
		return (struct image){};
	if (preserved)
		return (struct image){ bytes, size, false };
	copy = malloc(size);
	return (struct image){ copy ? memcpy(copy, bytes, size) : NULL, size, true };
}

static bool is_unchanged(int fd, const struct stat *before)
{
	struct stat now;

	return !fstat(fd, &now) && now.st_dev == before->st_dev && now.st_ino == before->st_ino &&
	       now.st_size == before->st_size && now.st_ctim.tv_sec == before->st_ctim.tv_sec &&
	       now.st_ctim.tv_nsec == before->st_ctim.tv_nsec;
}

static bool read_all(int fd, char *to, size_t size)
{
	while (size) {
		ssize_t got = TEMP_FAILURE_RETRY(read(fd, to, size));

		if (got <= 0)
			return false;
		to += got;
		size -= got;
	}
	return true;
}

/* @before is the file's status from before the driver read it. A pipe cannot be read twice. */
struct image image_from_file(const char *path, const struct stat *before)
{
	int fd = S_ISREG(before->st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
	size_t size = before->st_size;
	char *bytes;

	if (fd < 0)
		return (struct image){};
	bytes = calloc(1, size + 1);
	if (!bytes || !read_all(fd, bytes, size) || !is_unchanged(fd, before))
		size = 0;
	else if (!starts_with(bytes, FATBIN_MAGIC) && !starts_with(bytes, ELFMAG))
		size = ptx_size(bytes);
	close(fd);
	if (size)
		return (struct image){ bytes, size, true };
	free(bytes);
	return (struct image){};
}

static bool is_diagnostic(CUjit_option option)
{
	switch (option) {
	case CU_JIT_WALL_TIME:
	case CU_JIT_INFO_LOG_BUFFER:
	case CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES:
	case CU_JIT_ERROR_LOG_BUFFER:
	case CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES:
	case CU_JIT_LOG_VERBOSE:
	case CU_JIT_TARGET_FROM_CUCONTEXT:
		return true;
	default:
		return false;
	}
}

/*
 * Whether a load without @options produces the same code. The options below
 * CU_JIT_GLOBAL_SYMBOL_NAMES affect only the compiler, which a cubin does not go through.
 */
bool image_ignores_options(struct image image, unsigned int count, const CUjit_option *options)
{
	bool compiled = image.bytes && starts_with(image.bytes, ELFMAG);

	for (unsigned int i = 0; i < count; i++)
		if (!is_diagnostic(options[i]) &&
		    !(compiled && options[i] < CU_JIT_GLOBAL_SYMBOL_NAMES))
			return false;
	return true;
}

void image_free(struct image image)
{
	if (image.copied)
		free((void *)image.bytes);
}
