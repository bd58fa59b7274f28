// SPDX-License-Identifier: GPL-2.0
/*
 * A CUDA program that knows nothing of gmm.
 *
 *	client correct			pins 3 MiB in two ways, copies, and releases all
 *	client leak			leaves two ranges of 1 MiB registered
 *	client hold			registers 1 MiB, prints a line, and waits for the end of its input
 *	client USE HAZARD		registers memory, lets the hazard happen to it, and then uses it
 *
 * USE is upload, download, graph or register. HAZARD is a code of hazards.c, such as C1.
 */
#include <stdio.h>
#include <string.h>

#include "../kmod/hazards.h"
#include "../kmod/util.h"
#include "api.h"

/* NOLINTNEXTLINE(clang-diagnostic-unknown-attributes): GCC's clones have other names */
#define noinline __attribute__((noinline, noclone))

static void *device;
static char pageable[HUGE_PAGE];

static void call(int result)
{
	if (result)
		errx(CLIENT_CALL_FAILED, "CUDA error %d", result);
}

static void expect_all(const char *bytes, size_t size, char value)
{
	for (size_t i = 0; i < size; i++)
		if (bytes[i] != value)
			errx(CLIENT_WRONG_BYTES, "byte %zu is %d instead of %d", i, bytes[i],
			     value);
}

static void expect_on_device(size_t size, char value)
{
	call(api_download(pageable, device, size));
	expect_all(pageable, size, value);
}

/* Reports must name this, and use_buffer(). */
static noinline void pin_buffer(void *host, size_t size)
{
	call(api_register(host, size));
}

static noinline void use_buffer(const char *use, char *host, size_t size, char value)
{
	if (!strcmp(use, "download")) {
		call(api_upload(device, memset(pageable, value, size), size));
		call(api_download(host, device, size));
		expect_all(host, size, value);
		return;
	}
	memset(host, value, size);
	call(!strcmp(use, "graph") ? api_launch() : api_upload(device, host, size));
	expect_on_device(size, value);
}

static void correct(void)
{
	for (char round = 1; round <= 2; round++) {
		char *registered = map_private(NULL, MIB);
		void *allocated;

		pin_buffer(registered, MIB);
		call(api_alloc_host(&allocated, 2 * MIB));
		use_buffer("upload", registered, MIB, round);
		use_buffer("download", allocated, 2 * MIB, round);
		call(api_capture(device, registered, MIB));
		use_buffer("graph", registered, MIB, 7);
		MUST(api_register(registered, MIB));
		call(api_unregister(registered) ?: api_free_host(allocated));
		MUST(api_unregister(registered) && !munmap(registered, MIB));
	}
}

static const struct hazard *find_hazard(const char *code)
{
	for (size_t i = 0; i < nr_hazards; i++)
		if (!strncmp(hazards[i].name, code, strlen(code)) &&
		    hazards[i].name[strlen(code)] == ' ')
			return &hazards[i];
	errx(1, "there is no hazard %s", code);
}

static void suffer(const char *use, const struct hazard *hazard)
{
	struct scene scene = {};
	const char *skipped = hazard->set_up(&scene);

	if (skipped)
		errx(CLIENT_SKIPPED, "%s", skipped);
	pin_buffer(scene.addr, scene.length);
	call(api_capture(device, scene.addr, scene.length));
	use_buffer(use, scene.addr, scene.length, 2);

	hazard->event(&scene);
	MUST(!mprotect(scene.addr, scene.length, PROT_RW));
	if (!strcmp(use, "register"))
		pin_buffer(scene.addr, scene.length);
	use_buffer(use, scene.addr, scene.length, 3);
	use_buffer(use, scene.addr, scene.length, 4);
	call(api_unregister(scene.addr));
	scene_tear_down(&scene);
}

int main(int argc, char **argv)
{
	call(api_open(&device, sizeof(pageable)));
	if (argc == 3) {
		suffer(argv[1], find_hazard(argv[2]));
	} else if (!strcmp(argv[1], "leak")) {
		for (volatile int i = 0; i < 2; i++)
			pin_buffer(map_private(NULL, MIB), MIB);
	} else if (!strcmp(argv[1], "hold")) {
		pin_buffer(map_private(NULL, MIB), MIB);
		MUST(printf("%d\n", getpid()) > 0 && !fflush(stdout) && getchar() == EOF);
	} else {
		correct();
	}
	return 0;
}
