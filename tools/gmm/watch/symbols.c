// SPDX-License-Identifier: MIT
/* Finds functions and source lines with libdw, in the files as they are on disk now. */
#include <elfutils/libdwfl.h>

#include "watch.h"

char *__cxa_demangle(const char *name, char *buf, size_t *size, int *status);

static struct symbol_file {
	struct symbol_file *next;
	char *path;
	Dwfl *session;
	Dwfl_Module *module; /* NULL if it cannot be read */
} * files;

static Dwfl_Module *open_module(const char *path)
{
	static const Dwfl_Callbacks callbacks = { .find_elf = dwfl_build_id_find_elf,
						  .find_debuginfo = dwfl_standard_find_debuginfo };
	struct symbol_file *file = files;

	while (file && strcmp(file->path, path) != 0)
		file = file->next;
	if (file)
		return file->module;
	file = or_exit(malloc(sizeof(*file)));
	*file = (struct symbol_file){ files, or_exit(strdup(path)),
				      or_exit(dwfl_begin(&callbacks)) };
	files = file;
	if (is_file(path))
		file->module = dwfl_report_elf(file->session, path, path, -1, 0, true);
	dwfl_report_end(file->session, NULL, NULL);
	return file->module;
}

static json_t *function_at(Dwfl_Module *module, Dwarf_Addr addr)
{
	GElf_Off offset;
	GElf_Sym symbol;
	const char *name = dwfl_module_addrinfo(module, addr, &offset, &symbol, NULL, NULL, NULL);
	char *demangled;
	json_t *json;

	/* In a stripped file, the nearest symbol may be another function's. */
	if (!name || offset >= symbol.st_size)
		return json_null();
	demangled = strncmp(name, "_Z", 2) != 0 ? NULL : __cxa_demangle(name, NULL, NULL, NULL);
	json = path_json(demangled ?: name);
	free(demangled);
	return json;
}

/* A return address is just after its call. */
static json_t *frame_json(const char *frame)
{
	char *path;
	const uint64_t addr = strtoull(frame, &path, 16);
	Dwfl_Module *module = open_module(path += *path == ' ');
	Dwfl_Line *line = module ? dwfl_module_getsrc(module, addr - 1) : NULL;
	int number = 0;
	const char *source = line ? dwfl_lineinfo(line, NULL, &number, NULL, NULL, NULL) : NULL;

	return json_pack("{s:o, s:o, s:o, s:o, s:o}", "function",
			 module ? function_at(module, addr - 1) : json_null(), "file",
			 source ? path_json(source) : json_null(), "line",
			 source ? json_integer(number) : json_null(), "object",
			 *path ? path_json(path) : json_null(), "address",
			 json_sprintf("%#" PRIx64, addr));
}

json_t *symbolize(const char *stack, size_t length)
{
	json_t *frames = or_exit(json_array());

	for (const char *frame = stack; frame < stack + length; frame += strlen(frame) + 1)
		append_json(frames, frame_json(frame));
	return frames;
}

void symbols_release(void)
{
	while (files) {
		struct symbol_file *file = files;

		files = file->next;
		dwfl_end(file->session);
		free(file->path);
		free(file);
	}
}
