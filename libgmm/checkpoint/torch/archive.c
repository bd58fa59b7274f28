// SPDX-License-Identifier: MIT
/*
 * minizip reads a byte at a time, so its callbacks serve it from windows of the source: one for the
 * central directory, and one for the member that is open.
 */
#include <endian.h>
#include <inttypes.h>
#include <limits.h>
#include <string.h>

#include <unzip.h>

#include "checkpoint/torch/archive.h"

/* The directory of a few thousand tensors, or their pickle, takes one read. */
#define WINDOW_SIZE (256 * KIB)
#define WINDOW_MAX (8 * MIB)
#define NAME_SIZE 1024
#define DIRECTORY_MAX 100000000
#define EXTRA_SIZE 256
#define FLAG_ENCRYPTED 1
#define ZIP64_FIELD 1
#define ZIP64_MARK UINT32_MAX

struct archive_window {
	char *bytes;
	uint64_t start, size;
};

struct archive {
	struct source *source;
	unzFile zip;
	VEC(struct archive_member) members; /* sorted by name */
	VEC(char) names;

	uint64_t at; /* in the source */
	uint64_t shift; /* by which that is ahead of minizip's position; see read_zip64_field() */
	const struct archive_member *opening; /* until minizip seeks to its local header */
	struct archive_window directory, data;
	struct archive_window *window; /* the one that a read uses */
	struct torch_header *header; /* if it is set, it is all that can be read */
	bool finding; /* a read only sets the offset of @header, and fails */
	bool pads; /* a read past the end gives zeroes, since minizip may not know the member's size */
	struct saved_error error; /* of the source, which minizip cannot pass on */
};

static int fill_window(struct archive *a, struct archive_window *window, uint64_t start,
		       uint64_t size)
{
	int ret;

	free(window->bytes);
	*window = (struct archive_window){ malloc(size), start };
	ret = window->bytes ? source_read(a->source, window->bytes, size, start) : no_memory();
	if (!ret)
		window->size = size;
	return ret;
}

/* The directory is read in any order, so its window always reaches the end of the source. */
static int move_window(struct archive *a, struct archive_window *window)
{
	const uint64_t end = a->source->size;
	const bool follows = a->at == window->start + window->size;
	uint64_t size;

	if (window == &a->data) {
		size = max_u64(follows ? min_u64(4 * window->size, WINDOW_MAX) : 0, WINDOW_SIZE);
		return fill_window(a, window, a->at, min_u64(size, end - a->at));
	}
	if (end - a->at > DIRECTORY_MAX)
		return fail(
			-EBADMSG,
			"its zip archive's directory has more than %d bytes, which is the limit",
			DIRECTORY_MAX);
	size = min_u64(max_u64(end - a->at, WINDOW_SIZE), end);
	return fill_window(a, window, end - size, size);
}

static uLong read_callback(void *opaque, void *stream, void *buf, uLong size)
{
	struct archive *a = opaque;
	struct archive_window header, *window = a->window;
	uLong done = 0;

	if (a->finding) {
		a->header->offset = a->at;
		return 0;
	}
	if (a->header) {
		header = (struct archive_window){ a->header->bytes, a->header->offset,
						  TORCH_HEADER_SIZE };
		window = &header;
	}
	while (done < size && a->at < a->source->size && !a->error.err) {
		const uint64_t within = a->at - window->start;
		size_t part;

		if (within >= window->size) {
			if (a->header)
				break;
			error_save(&a->error, move_window(a, window));
			continue;
		}
		part = min_u64(size - done, window->size - within);
		memcpy((char *)buf + done, window->bytes + within, part);
		done += part;
		a->at += part;
	}
	if (!a->pads || !done || a->error.err)
		return done;
	memset((char *)buf + done, 0, size - done);
	return size;
}

static long seek_callback(void *opaque, void *stream, ZPOS64_T offset, int origin)
{
	struct archive *a = opaque;

	if (a->opening && offset == ZIP64_MARK)
		a->shift = a->opening->far_header - ZIP64_MARK;
	a->opening = NULL;
	if (origin == ZLIB_FILEFUNC_SEEK_SET)
		offset += a->shift;
	else if (origin == ZLIB_FILEFUNC_SEEK_CUR)
		offset += a->at;
	else
		offset += a->source->size;
	a->at = offset;
	return 0;
}

static ZPOS64_T tell_callback(void *opaque, void *stream)
{
	return ((struct archive *)opaque)->at;
}

static void *open_callback(void *opaque, const void *name, int mode)
{
	return opaque;
}

static int close_callback(void *opaque, void *stream)
{
	return 0;
}

/* minizip asks after a short read, and would take it for zeroes if there were no error. */
static int error_callback(void *opaque, void *stream)
{
	return 1;
}

static int fail_zip(const struct archive *a, int status, const char *what, const char *name)
{
	if (a->error.err)
		return error_restore(&a->error);
	if (status == UNZ_INTERNALERROR || status == Z_MEM_ERROR)
		return no_memory();
	return fail(-EBADMSG, "its zip archive is truncated or damaged: %s%.200s; %s", what, name,
		    "download or save it again");
}

static uint64_t little_endian_64(const uint8_t *bytes)
{
	uint64_t number;

	memcpy(&number, bytes, sizeof(number));
	return le64toh(number);
}

/*
 * The zip64 field has, in this order, those of a member's size, compressed size and header's offset
 * that are ZIP64_MARK. minizip 1.1, which Debian 12 has, ignores it on 64-bit machines.
 */
static void read_zip64_field(const uint8_t *extra, unz_file_info64 *info, uint64_t *far_header)
{
	const size_t size = min_u64(info->size_file_extra, EXTRA_SIZE);

	for (size_t at = 0, length; at + 4 <= size; at += 4 + length) {
		const uint8_t *next = extra + at + 4, *end;

		length = extra[at + 2] | extra[at + 3] << 8;
		if ((extra[at] | extra[at + 1] << 8) != ZIP64_FIELD || length < 8 ||
		    length > size - at - 4)
			continue;
		end = next + align_down(length, 8);
		if (info->uncompressed_size == ZIP64_MARK) {
			info->uncompressed_size = little_endian_64(next);
			next += 8;
		}
		if (info->compressed_size == ZIP64_MARK && next < end)
			info->compressed_size = little_endian_64(next);
		*far_header = little_endian_64(end - 8);
		return;
	}
}

static int add_member(struct archive *a)
{
	struct archive_member member = {};
	uint8_t extra[EXTRA_SIZE];
	unz64_file_pos position;
	unz_file_info64 info;
	int status;

	if (vec_reserve(&a->names, a->names.count + NAME_SIZE))
		return -ENOMEM;
	status = unzGetCurrentFileInfo64(a->zip, &info, a->names.at + a->names.count, NAME_SIZE - 1,
					 extra, sizeof(extra), NULL, 0);
	if (!status)
		status = unzGetFilePos64(a->zip, &position);
	if (status)
		return fail_zip(a, status, "its directory cannot be read", "");
	a->names.at[a->names.count + NAME_SIZE - 1] = '\0';
	a->names.count += strlen(a->names.at + a->names.count) + 1;

	read_zip64_field(extra, &info, &member.far_header);
	member.size = info.uncompressed_size;
	member.packed_size = info.compressed_size;
	member.crc = info.crc;
	member.stored = !info.compression_method && !(info.flag & FLAG_ENCRYPTED) &&
			info.compressed_size == info.uncompressed_size;
	member.position = position.pos_in_zip_directory;
	member.number = position.num_of_file;
	return vec_push(&a->members, member);
}

static int by_name(const void *a, const void *b)
{
	return strcmp(((const struct archive_member *)a)->name,
		      ((const struct archive_member *)b)->name);
}

static int list_members(struct archive *a)
{
	unz_global_info64 info;
	const char *name;

	unzGetGlobalInfo64(a->zip, &info);
	if (info.number_entry > ARCHIVE_MEMBERS_MAX)
		return fail(-EBADMSG, "its zip archive has %" PRIu64 " members; the limit is %d",
			    (uint64_t)info.number_entry, ARCHIVE_MEMBERS_MAX);
	for (size_t i = 0; i < info.number_entry; i++) {
		int ret = i ? unzGoToNextFile(a->zip) : unzGoToFirstFile(a->zip);

		ret = ret ? fail_zip(a, ret, "its directory cannot be read", "") : add_member(a);
		if (ret)
			return ret;
	}

	name = a->names.at;
	for (size_t i = 0; i < a->members.count; i++, name += strlen(name) + 1)
		a->members.at[i].name = name;
	vec_sort(&a->members, by_name);
	for (size_t i = 1; i < a->members.count; i++)
		if (!by_name(&a->members.at[i - 1], &a->members.at[i]))
			return fail(-EBADMSG, "its zip archive has \"%.200s\" twice",
				    a->members.at[i].name);
	return 0;
}

int archive_open(struct source *source, struct archive **out)
{
	struct archive *a = calloc(1, sizeof(*a));
	zlib_filefunc64_def callbacks = { .zopen64_file = open_callback,
					  .zread_file = read_callback,
					  .ztell64_file = tell_callback,
					  .zseek64_file = seek_callback,
					  .zclose_file = close_callback,
					  .zerror_file = error_callback,
					  .opaque = a };
	int ret;

	if (!a)
		return no_memory();
	a->source = source;
	a->window = &a->directory;
	errno = 0;
	a->zip = unzOpen2_64("", &callbacks);
	if (a->zip)
		ret = list_members(a);
	else
		ret = fail_zip(a, errno == ENOMEM ? UNZ_INTERNALERROR : UNZ_BADZIPFILE,
			       "there is no directory at its end", "");
	if (ret)
		archive_close(a);
	else
		*out = a;
	return ret;
}

void archive_close(struct archive *a)
{
	if (a->zip)
		unzClose(a->zip);
	free(a->members.at);
	free(a->names.at);
	free(a->directory.bytes);
	free(a->data.bytes);
	free(a);
}

const char *archive_first_name(const struct archive *a)
{
	return a->members.count ? a->names.at : "";
}

struct archive_member *archive_find(const struct archive *a, const char *name)
{
	if (!a->members.count)
		return NULL;
	return bsearch(&(struct archive_member){ name }, a->members.at, a->members.count,
		       sizeof(struct archive_member), by_name);
}

/* With @header, opens it only to find that or its data. Returns minizip's status. */
static int open_member(struct archive *a, const struct archive_member *member,
		       struct torch_header *header, bool finding)
{
	int status;

	a->window = &a->directory;
	a->shift = 0;
	status = unzGoToFilePos64(a->zip, &(unz64_file_pos){ member->position, member->number });
	a->window = &a->data;
	a->opening = member;
	a->header = header;
	a->finding = finding;
	if (!status)
		status = unzOpenCurrentFile2(a->zip, NULL, NULL, !!header);
	a->opening = NULL;
	a->header = NULL;
	a->finding = false;
	return status;
}

int archive_read(struct archive *a, const struct archive_member *member, char **out)
{
	char *bytes = member->size < INT_MAX ? malloc(member->size + 1) : NULL;
	int status, ret = 0;

	if (!bytes)
		return no_memory();
	status = open_member(a, member, NULL, false);
	if (!status) {
		const uint64_t start = unzGetCurrentFileZStreamPos64(a->zip) + a->shift;

		a->pads =
			start <= a->source->size && member->packed_size <= a->source->size - start;
		status = a->pads ? unzReadCurrentFile(a->zip, bytes, member->size) : UNZ_BADZIPFILE;
		a->pads = false;
		unzCloseCurrentFile(a->zip);
	}
	if (status != (int)member->size)
		ret = fail_zip(a, status, "cannot read ", member->name);
	else if (member->crc && crc32(0, (Bytef *)bytes, member->size) != member->crc)
		ret = fail_zip(a, UNZ_CRCERROR, "the CRC-32 does not match in ", member->name);
	if (ret) {
		free(bytes);
		return ret;
	}
	bytes[member->size] = '\0';
	*out = bytes;
	return 0;
}

static int locate_data(struct archive *a, struct archive_member *member,
		       struct torch_header *header, uint64_t limit)
{
	int status = open_member(a, member, header, false);

	if (status)
		return fail_zip(a, status, "cannot read ", member->name);
	member->offset = unzGetCurrentFileZStreamPos64(a->zip) + a->shift;
	unzCloseCurrentFile(a->zip);
	if (member->offset > limit || member->size > limit - member->offset)
		return fail_zip(a, UNZ_BADZIPFILE, "there is no room for ", member->name);
	return 0;
}

/*
 * Only a member's local header says where its data starts, and minizip does not tell where that
 * header is. So each member is opened twice: first to see which bytes minizip asks for, and again
 * when all of those have been read together.
 */
int archive_locate(struct archive *a, struct archive_member **members, size_t count)
{
	struct torch_header *headers = new_array(count, sizeof(*headers));
	int ret;

	if (!headers)
		return no_memory();
	for (size_t i = 0; i < count; i++) {
		headers[i].owner = i;
		open_member(a, members[i], &headers[i], true);
	}
	ret = error_restore(&a->error) ?:
		      torch_read_headers(a->source, headers, count, TORCH_HEADER_SIZE);
	for (size_t i = 0; i < count && !ret; i++)
		ret = locate_data(a, members[headers[i].owner], &headers[i],
				  i + 1 < count ? headers[i + 1].offset : a->source->size);
	free(headers);
	return ret;
}
