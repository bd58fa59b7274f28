// SPDX-License-Identifier: MIT
/*
 * The format since PyTorch 1.6: a zip archive with one directory. "data.pkl" there is the pickle,
 * and "data/KEY" is a storage, which is not compressed.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "checkpoint/torch/archive.h"

#define RECORD_NAME_SIZE 2048
#define BYTE_ORDER_MAX 16

static struct archive_member *find_record(const struct archive *archive, const char *name,
					  const char *key, int key_length)
{
	const char *first = archive_first_name(archive);
	char path[RECORD_NAME_SIZE];

	snprintf(path, sizeof(path), "%.*s/%s%.*s", (int)strcspn(first, "/"), first, name,
		 key_length, key);
	return archive_find(archive, path);
}

/* PyTorch takes a file without the record for little-endian too. */
static int check_byte_order(struct archive *archive)
{
	const struct archive_member *record = find_record(archive, "byteorder", "", 0);
	char *order = NULL;
	int ret = 0;

	if (!record)
		return 0;
	if (record->size <= BYTE_ORDER_MAX)
		ret = archive_read(archive, record, &order);
	if (!ret && order && !strcmp(order, "big"))
		ret = fail(-EOPNOTSUPP,
			   "its tensors are big-endian; load it with PyTorch and save it "
			   "again on a little-endian machine");
	else if (!ret && (!order || strcmp(order, "little") != 0))
		ret = fail(-EBADMSG, "its byte order is neither \"little\" nor \"big\"");
	free(order);
	return ret;
}

static int read_pickle(struct torch_file *file, struct archive *archive)
{
	const struct archive_member *record = find_record(archive, "data.pkl", "", 0);
	size_t at = 0;
	int ret;

	if (!record)
		return fail(-EBADMSG,
			    "this is a zip archive that starts with \"%.200s\", and not one that "
			    "torch.save wrote; unpack it first",
			    archive_first_name(archive));
	if (find_record(archive, "constants.pkl", "", 0))
		return fail(-EOPNOTSUPP, "this is a TorchScript program, as torch.jit.save writes; "
					 "save its state_dict() with torch.save");
	if (record->size > PICKLE_MAX)
		return fail(-EBADMSG, "its pickle has %" PRIu64 " bytes; the limit is %d",
			    record->size, PICKLE_MAX);
	ret = archive_read(archive, record, &file->pickle.bytes);
	if (ret)
		return ret;
	file->pickle.size = record->size;
	ret = pickle_parse(&file->pickle, &at, &file->root);
	return ret == PICKLE_TRUNCATED ? fail(-EBADMSG, "its pickle ends too early") : ret;
}

static int find_storage(const struct archive *archive, const struct torch_storage *storage,
			struct archive_member **out)
{
	struct archive_member *member =
		find_record(archive, "data/", storage->key, storage->key_length);

	if (!member || memchr(storage->key, 0, storage->key_length))
		return fail(-EBADMSG, "its zip archive lacks the storage \"data/%.*s\"",
			    (int)storage->key_length, storage->key);
	if (member->size != storage->size)
		return fail(-EBADMSG,
			    "\"%.200s\" has %" PRIu64 " bytes, and its pickle says %" PRIu64,
			    member->name, member->size, storage->size);
	if (!member->stored && member->size)
		return fail(-EOPNOTSUPP,
			    "\"%.200s\" is compressed or encrypted, so another tool has repacked "
			    "the archive; unpack it, and pack it with \"zip -0 -r\"",
			    member->name);
	*out = member;
	return 0;
}

static int place_storages(struct torch_file *file, struct archive *archive)
{
	const size_t count = file->storages.count;
	struct archive_member **members = new_array(count, sizeof(struct archive_member *));
	int ret = members ? 0 : no_memory();

	for (size_t i = 0; i < count && !ret; i++)
		ret = find_storage(archive, &file->storages.at[i], &members[i]);
	if (!ret)
		ret = archive_locate(archive, members, count);
	for (size_t i = 0; i < count && !ret; i++) {
		file->storages.at[i].offset = members[i]->offset;
		file->storages.at[i].crc = members[i]->crc;
	}
	free(members);
	return ret;
}

int torch_read_zip(struct torch_file *file)
{
	struct archive *archive;
	int ret = archive_open(file->source, &archive);

	if (ret)
		return ret;
	ret = read_pickle(file, archive) ?: check_byte_order(archive);
	if (!ret)
		ret = torch_list_storages(file) ?: place_storages(file, archive);
	archive_close(archive);
	return ret;
}
