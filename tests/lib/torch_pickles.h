/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Files as torch.save writes them, without Python. Each has the storages "0", "1" and "2", of
 * TORCH_COUNT floats. Element i of storage s is 100 * s + i.
 */
#ifndef TORCH_PICKLES_H
#define TORCH_PICKLES_H

#include <stdio.h>

#include "support.h"

#define TORCH_STORAGES 3
#define TORCH_COUNT 24

/* clang-format off */
#define PICKLED(text) "\x80\2" text ".", sizeof(text) + 2
#define STORAGE_OF(key, class) "(U\7storage" class "U\1" key "U\3cpuK\30NtQ"
#define STORAGE(key) STORAGE_OF(key, "ctorch\nFloatStorage\n")
#define GEOMETRY(offset, shape, strides) "K" offset "(" shape "t(" strides "t\x89}"
#define TENSOR(key, offset, shape, strides) \
	"ctorch._utils\n_rebuild_tensor_v2\n(" STORAGE(key) GEOMETRY(offset, shape, strides) "tR"

/* w is [4, 6]; t is [6, 4] and transposed; a, b and c are 0:8, 4:12 and 16:24 of one storage. */
#define TORCH_VIEWS \
	"}(U\1w" TENSOR("0", "\0", "K\4K\6", "K\6K\1") "q\1" \
	"U\3tie" "h\1" \
	"U\1t" TENSOR("1", "\0", "K\6K\4", "K\1K\6") \
	"U\4flat" "}(U\1a" TENSOR("2", "\0", "K\10", "K\1") \
	"U\1b" TENSOR("2", "\4", "K\10", "K\1") \
	"U\1c" TENSOR("2", "\20", "K\10", "K\1") \
	"U\4gaps" TENSOR("2", "\1", "K\3", "K\2") "u" \
	"U\5epoch" "K\7" "U\5betas" "G?\xe0\0\0\0\0\0\0" "N\x86" "u"

/* A module that refers to itself, a list, and a quantised tensor. */
#define TORCH_OBJECTS \
	"](cmodels\nNet\n)\x81q\1}(U\10training\x88" \
	"U\13_parameters" "ccollections\nOrderedDict\n)RU\6weight" \
	"ctorch._utils\n_rebuild_parameter\n" TENSOR("0", "\0", "K\30", "K\1") "\x88}\x87Rs" \
	"U\4self" "h\1" "U\4name" "X\3\0\0\0net" "ub" \
	"ctorch._utils\n_rebuild_tensor_v3\n(" STORAGE("1") GEOMETRY("\0", "K\2", "K\1") \
	"ctorch\nuint16\ntR" \
	"ctorch._utils\n_rebuild_qtensor\n(" STORAGE("2") GEOMETRY("\0", "K\2", "K\1") "tR" "e"
/* clang-format on */

static inline void torch_storage(int number, float values[TORCH_COUNT])
{
	for (int i = 0; i < TORCH_COUNT; i++)
		values[i] = (float)(100 * number + i);
}

static inline void write_torch_legacy(const char *path, const char *pickle, size_t size)
{
	static const char start[] = "\x80\2\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19."
				    "\x80\2M\xe9\3.\x80\2}.";
	FILE *file = fopen(path, "w");
	float values[TORCH_COUNT];

	must_syscall(file, path);
	fwrite(start, 1, sizeof(start) - 1, file);
	fwrite(pickle, 1, size, file);
	fputs("\x80\2](U\0010U\0011U\0012e.", file);
	for (int i = 0; i < TORCH_STORAGES; i++) {
		torch_storage(i, values);
		fwrite(&(uint64_t){ TORCH_COUNT }, sizeof(uint64_t), 1, file);
		fwrite(values, 1, sizeof(values), file);
	}
	must_syscall(!ferror(file) && !fclose(file), path);
}

#endif /* TORCH_PICKLES_H */
