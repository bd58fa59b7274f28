/* SPDX-License-Identifier: GPL-2.0 */
/* The files of torch_pickles.h as zip archives. It needs minizip. */
#ifndef TORCH_ZIP_H
#define TORCH_ZIP_H

#include <zip.h>

#include "torch_pickles.h"

static inline void add_record(zipFile zip, const char *name, const void *bytes, size_t size,
			      bool crc)
{
	must_syscall(!zipOpenNewFileInZip2(zip, name, NULL, NULL, 0, NULL, 0, NULL, 0, 0, true) &&
			     !zipWriteInFileInZip(zip, bytes, size) &&
			     !zipCloseFileInZipRaw(zip, size, crc ? crc32(0, bytes, size) : 0),
		     name);
}

static inline void write_torch_zip(const char *path, const char *pickle, size_t size, bool crcs)
{
	zipFile zip = zipOpen(path, APPEND_STATUS_CREATE);
	float values[TORCH_COUNT];
	char name[] = "m/data/0";

	must_syscall(zip, path);
	add_record(zip, "m/data.pkl", pickle, size, crcs);
	add_record(zip, "m/byteorder", "little", strlen("little"), crcs);
	for (int i = 0; i < TORCH_STORAGES; i++, name[sizeof(name) - 2]++) {
		torch_storage(i, values);
		add_record(zip, name, values, sizeof(values), crcs);
	}
	must_syscall(!zipClose(zip, NULL), path);
}

#endif /* TORCH_ZIP_H */
