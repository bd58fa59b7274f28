// SPDX-License-Identifier: MIT
/*
 * Stacks as file names and addresses in those files, in hexadecimal. "gmm watch" finds their
 * symbols, so that no debugging information is read in the program.
 */
#include <execinfo.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>

#include "watch.h"

#define MAX_FRAMES 48

struct stack {
	void *frames[MAX_FRAMES];
	const char *files[MAX_FRAMES];
	uintptr_t bases[MAX_FRAMES];
	int count;
};

static int find_files(struct dl_phdr_info *file, size_t size, void *arg)
{
	struct stack *stack = arg;

	for (const ElfW(Phdr) *segment = file->dlpi_phdr;
	     segment < file->dlpi_phdr + file->dlpi_phnum; segment++) {
		for (int i = 0; segment->p_type == PT_LOAD && i < stack->count; i++) {
			if ((uintptr_t)stack->frames[i] - file->dlpi_addr - segment->p_vaddr >=
			    segment->p_memsz)
				continue;
			stack->files[i] = *file->dlpi_name ? file->dlpi_name : "/proc/self/exe";
			stack->bases[i] = file->dlpi_addr;
		}
	}
	return 0;
}

static bool is_own(const struct stack *stack, int frame)
{
	extern const char __ehdr_start[] __attribute__((visibility("hidden")));

	return stack->files[frame] && stack->bases[frame] == (uintptr_t)__ehdr_start;
}

size_t stack_capture(struct watch_message *message)
{
	struct stack stack = {};
	char *path = NULL;
	size_t length = 0;
	int first = 0;

	stack.count = backtrace(stack.frames, MAX_FRAMES);
	dl_iterate_phdr(find_files, &stack);
	for (int i = 0; i < stack.count; i++)
		if (is_own(&stack, i))
			first = i + 1;
	for (int i = first; i < stack.count; i++) {
		const size_t room = sizeof(message->text) - length;
		size_t needed;

		if (i == first || stack.files[i] != stack.files[i - 1]) {
			free(path);
			path = stack.files[i] ? realpath(stack.files[i], NULL) : NULL;
		}
		needed = 1 + snprintf(message->text + length, room, "%zx %s",
				      (size_t)((uintptr_t)stack.frames[i] - stack.bases[i]),
				      path ?: "");
		if (needed > room)
			break;
		length += needed;
	}
	free(path);
	return length;
}
