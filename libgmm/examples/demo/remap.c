// SPDX-License-Identifier: MIT
/* With gmm.ko: replaces an adopted buffer without telling the library. */
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "demo.h"

#define SIZE (1 << 20)

extern char **environ;

static void *map_filled(void *at, int value)
{
	void *addr = mmap(at, SIZE, PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED_NOREPLACE : 0), -1, 0);

	if (addr == MAP_FAILED)
		die("cannot map the buffer");
	return memset(addr, value, SIZE);
}

static struct gmm_tensor adopt(struct demo *demo, void *addr, const char *label)
{
	struct gmm_tensor tensor;
	gmm_id id;

	check(gmm_adopt(demo->gmm, addr, SIZE, GMM_OPTS(gmm_adopt_opts, .label = label), &id));
	check(gmm_tensor_init(&tensor, id, GMM_U8, 1, (int64_t[]){ SIZE }));
	return tensor;
}

static void replay(struct demo *demo, struct gmm_graph *graph, gmm_id result, const void *want)
{
	void *got;

	check(gmm_graph_launch(graph, demo->stream));
	check(gmm_stream_sync(demo->stream));
	check(gmm_address(demo->gmm, result, &got));
	if (memcmp(got, want, SIZE) != 0)
		die("the replay did not deliver the buffer's bytes");
}

static void run_gmmstat(char *gmmstat)
{
	char pid[16], *argv[] = { gmmstat, "--pid", pid, NULL };
	int status;
	pid_t child;

	snprintf(pid, sizeof(pid), "%d", getpid());
	printf("   $ gmmstat --pid %s\n", pid);
	if (posix_spawnp(&child, gmmstat, NULL, NULL, argv, environ) ||
	    waitpid(child, &status, 0) < 0 || status)
		die("gmmstat failed");
}

void demo_remap(struct demo *demo, char **args)
{
	static const char *const names[] = { "batch", "on device", "result" };
	struct gmm_info info = { .size = sizeof(info) };
	struct gmm_tensor t[3];
	struct gmm_graph *graph;
	void *buffer;
	gmm_id old;

	check(gmm_query(demo->gmm, &info));
	if (!info.module_abi)
		die("this step needs gmm.ko, and access to /dev/gmm");

	buffer = map_filled(NULL, 1);
	t[0] = adopt(demo, buffer, "old buffer");
	t[1] = alloc_like(demo, &t[0], GMM_U8, GMM_DEVICE, NULL);
	t[2] = alloc_like(demo, &t[0], GMM_U8, GMM_HOST, NULL);
	check(gmm_capture_begin(demo->stream));
	check(gmm_copy(demo->stream, &t[1], &t[0]));
	check(gmm_copy(demo->stream, &t[2], &t[1]));
	check(gmm_capture_end(demo->stream, &(struct gmm_list){ 3, t, names }, NULL, &graph));
	replay(demo, graph, t[2].id, buffer);

	munmap(buffer, SIZE);
	map_filled(buffer, 2);
	printf("5. Adopted a buffer at %p, unmapped it, and mapped that address again.\n", buffer);
	expect_refusal(demo, graph);

	old = t[0].id;
	t[0] = adopt(demo, buffer, "new buffer");
	check(gmm_graph_bind(graph, &(struct gmm_list){ 1, t, names }, NULL));
	replay(demo, graph, t[2].id, buffer);
	printf("   Adopted and bound the new buffer. The replay delivers its bytes.\n");

	run_gmmstat(args[0]);
	check(gmm_free(demo->gmm, old));
	check(gmm_free(demo->gmm, t[0].id));
	munmap(buffer, SIZE);
}
