// SPDX-License-Identifier: MIT
#include <dlfcn.h>

#include "core/error.h"
#include "core/fork.h"
#include "io/libcurl.h"

#define SONAME "libcurl.so.4"
#define MAX_IDLE 64

struct libcurl libcurl_calls;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* protects the rest */
static bool is_open;
static size_t users, nr_idle;
static CURL *idle[MAX_IDLE];

DEFINE_FORK_LOCK(lock)

/* Closing a handle would end the parent's TLS session, so the child only forgets them. */
static void fork_child(void)
{
	nr_idle = 0;
	pthread_mutex_unlock(&lock);
}

static void __attribute__((constructor)) watch_forks(void)
{
	pthread_atfork(fork_prepare, fork_parent, fork_child);
}

static int open_library(void)
{
	void *library = dlopen(SONAME, RTLD_NOW | RTLD_LOCAL);
	bool complete = library;

#define RESOLVE(name)                                                         \
	libcurl_calls.name = complete ? dlsym(library, "curl_" #name) : NULL; \
	complete = libcurl_calls.name;
	LIBCURL_CALLS(RESOLVE)
	if (!complete)
		return fail(-EOPNOTSUPP,
			    "URLs need libcurl; install it, as libcurl4 on Debian (%s)", dlerror());
	if (libcurl_calls.global_init(CURL_GLOBAL_DEFAULT))
		return fail(-EIO, "libcurl cannot be initialised");
	is_open = true;
	return 0;
}

int libcurl_get(void)
{
	int ret;

	pthread_mutex_lock(&lock);
	ret = is_open ? 0 : open_library();
	users += !ret;
	pthread_mutex_unlock(&lock);
	return ret;
}

void libcurl_put(void)
{
	pthread_mutex_lock(&lock);
	if (!--users)
		while (nr_idle)
			libcurl_calls.easy_cleanup(idle[--nr_idle]);
	pthread_mutex_unlock(&lock);
}

CURL *libcurl_take_handle(void)
{
	CURL *handle;

	pthread_mutex_lock(&lock);
	handle = nr_idle ? idle[--nr_idle] : NULL;
	pthread_mutex_unlock(&lock);
	return handle ?: libcurl_calls.easy_init();
}

void libcurl_return_handle(CURL *handle)
{
	bool kept;

	libcurl_calls.easy_reset(handle);
	pthread_mutex_lock(&lock);
	kept = nr_idle < MAX_IDLE;
	if (kept)
		idle[nr_idle++] = handle;
	pthread_mutex_unlock(&lock);
	if (!kept)
		libcurl_calls.easy_cleanup(handle);
}
