// SPDX-License-Identifier: MIT
/* The connection to "gmm watch". */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "watch.h"

bool watch_repairs;

static char token[WATCH_TOKEN_SIZE];
static struct sockaddr_un address = { AF_UNIX };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the connection; innermost */
static int connection = -1;
static ino_t connection_inode;

/* A program may close every descriptor, and then reuse our number. */
static bool is_connected(void)
{
	struct stat now;

	return !fstat(connection, &now) && S_ISSOCK(now.st_mode) && now.st_ino == connection_inode;
}

static void disconnect_child(void)
{
	if (is_connected())
		close(connection);
	connection = -1;
	pthread_mutex_init(&lock, NULL);
}

static void read_settings(void)
{
	const char *setting = getenv(WATCH_ADDRESS_ENV);

	watch_repairs = getenv(WATCH_REPAIR_ENV);
	pthread_atfork(NULL, NULL, disconnect_child);
	if (!setting || strlen(setting) <= sizeof(token))
		return;
	memcpy(token, setting, sizeof(token));
	snprintf(address.sun_path + 1, sizeof(address.sun_path) - 1, "%s", setting + sizeof(token));
}

/*
 * Before the program can clear its environment. The constructor of one of its libraries may call CUDA
 * even earlier.
 */
static void __attribute__((constructor)) init(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, read_settings);
}

static bool open_connection(void)
{
	const socklen_t size =
		offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
	int low = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	struct stat st;

	if (low < 0)
		return false;
	/* Do not take the number of a standard stream that is closed. */
	connection = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
	close(low);
	if (connection < 0)
		return false;
	if (!TEMP_FAILURE_RETRY(connect(connection, (struct sockaddr *)&address, size)) &&
	    !fstat(connection, &st)) {
		connection_inode = st.st_ino;
		return true;
	}
	close(connection);
	connection = -1;
	return false;
}

static bool is_fault(const struct watch_message *message)
{
	return message->event == WATCH_USED || message->event == WATCH_BLOCKED;
}

static bool deliver(struct watch_message *message, size_t size)
{
	memcpy(message->token, token, sizeof(token));
	return *token && (is_connected() || open_connection()) &&
	       TEMP_FAILURE_RETRY(send(connection, message, size, MSG_NOSIGNAL)) > 0 &&
	       (!is_fault(message) || TEMP_FAILURE_RETRY(recv(connection, &(char){ 0 }, 1, 0)) > 0);
}

void report_send(struct watch_message *message, size_t length)
{
	static atomic_bool told;
	bool sent;
	int cancel;

	init();
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel);
	pthread_mutex_lock(&lock);
	sent = deliver(message, offsetof(struct watch_message, text) + length);
	pthread_mutex_unlock(&lock);
	if (!sent && !atomic_exchange(&told, true))
		dprintf(STDERR_FILENO,
			"gmm watch: process %d cannot reach it, and is left out of the summary\n",
			getpid());
	if (!sent && is_fault(message) && message->cause != WATCH_UNKNOWN)
		dprintf(STDERR_FILENO,
			"gmm watch: %s at %#zx in process %d meets a stale registration\n",
			message->call, (size_t)message->addr, getpid());
	pthread_setcancelstate(cancel, NULL);
}

struct watch_message *report_create(const char *call, uint64_t addr, uint64_t size, size_t *length)
{
	struct watch_message *message = calloc(1, sizeof(*message));

	if (!message)
		return NULL;
	message->addr = addr;
	message->size = size;
	snprintf(message->call, sizeof(message->call), "%s", call);
	*length = stack_capture(message);
	return message;
}

void report_event(enum watch_event event, uint64_t pin)
{
	struct watch_message *message = calloc(1, sizeof(*message));

	if (!message)
		return;
	message->event = event;
	message->pin = pin;
	report_send(message, 0);
	free(message);
}

void report_warning(const char *format, ...)
{
	struct watch_message *message = calloc(1, sizeof(*message));
	va_list list;

	if (!message)
		return;
	message->event = WATCH_WARNING;
	va_start(list, format);
	vsnprintf(message->text, sizeof(message->text), format, list);
	va_end(list);
	report_send(message, strlen(message->text) + 1);
	free(message);
}
