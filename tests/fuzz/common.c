// SPDX-License-Identifier: GPL-2.0
#include <sanitizer/common_interface_defs.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fuzz.h"

void check_failed(const char *file, int line, const char *what)
{
	char text[4096];

	/* Standard error is closed, but the sanitizer has a copy. */
	snprintf(text, sizeof(text), "%s:%d: %s is false; the last error was: %s", file, line, what,
		 gmm_last_error());
	__sanitizer_report_error_summary(text);
	abort();
}

bool refused(int ret)
{
	CHECK(!ret || (ret < 0 && *gmm_last_error()));
	return ret;
}

void put_file(const char *path, const void *bytes, size_t size)
{
	FILE *file;

	/* ext4 flushes a file that is truncated and written again. */
	unlink(path);
	file = fopen(path, "w");
	CHECK(file && fwrite(bytes, 1, size, file) == size && !fclose(file));
}

struct bytes get_file(const char *path)
{
	FILE *file = fopen(path, "r");
	struct bytes bytes = {};
	struct stat st;

	if (!file)
		return bytes;
	CHECK(!fstat(fileno(file), &st));
	bytes = (struct bytes){ calloc(st.st_size + 1, 1), st.st_size };
	CHECK(fread(bytes.at, 1, bytes.size, file) == bytes.size && !fclose(file));
	return bytes;
}

void check_same(struct bytes a, struct bytes b)
{
	bool same = a.size == b.size && !memcmp(a.at, b.at, a.size);

	if (!same) {
		__sanitizer_report_error_summary(a.at);
		__sanitizer_report_error_summary(b.at);
	}
	CHECK(same);
	free(a.at);
	free(b.at);
}

struct gmm *open_context(const char *device)
{
	struct gmm *gmm;

	CHECK(!gmm_open(
		GMM_OPTS(gmm_opts, .device = device, .flags = GMM_OPEN_NO_MODULE, .threads = 1),
		&gmm));
	CHECK(!gmm_pool_set_limit(gmm, GMM_HOST, 64 * DATA_MAX));
	CHECK(!gmm_pool_set_limit(gmm, GMM_DEVICE, 64 * DATA_MAX));
	return gmm;
}
