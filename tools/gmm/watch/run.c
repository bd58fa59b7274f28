// SPDX-License-Identifier: MIT
/* Runs the command, and receives its processes' messages until all of them have ended. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "watch.h"

#define SHIM "libgmm_watch.so"
#define EXIT_FAULT 3
/* As a shell's. */
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127
#define NOTICE_MS 2000

enum {
	SIGNALS,
	LISTENER,
	FIRST_PROCESS
};

struct session {
	struct watch watch;
	char token[WATCH_TOKEN_SIZE + 1];
	struct pollfd *fds; /* by the enum above */
	struct watched_process *processes; /* with the same indices */
	size_t count;
	pid_t command; /* 0 once it has ended */
	int status;
	bool over;
};

static void add_fd(struct session *s, int fd, pid_t pid)
{
	s->fds = or_exit(reallocarray(s->fds, s->count + 1, sizeof(*s->fds)));
	s->processes = or_exit(reallocarray(s->processes, s->count + 1, sizeof(*s->processes)));
	s->fds[s->count] = (struct pollfd){ fd, POLLIN };
	s->processes[s->count++] = (struct watched_process){ pid };
}

static void set_joined(const char *name, const char *first, const char *second)
{
	char *value;

	if (asprintf(&value, "%s%s%s", first ?: "", first && second ? ":" : "", second ?: "") < 0 ||
	    setenv(name, value, 1))
		exit(out_of_memory());
	free(value);
}

/* The shim is installed beside the library. */
static int preload_shim(void)
{
	char path[PATH_MAX], dir[PATH_MAX];
	Dl_info library = {};
	int fd;

	dladdr(gmm_version(), &library);
	if (!realpath(library.dli_fname ?: "", path) ||
	    make_path(path, "%s/" SHIM, dir_of(path, dir)))
		return complain("cannot find the directory of libgmm");
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return complain("cannot open %s: %m; it is built only with the CUDA toolkit", path);
	/* LD_PRELOAD has no way to quote its separators. */
	if (strpbrk(path, " :"))
		snprintf(path, sizeof(path), "/proc/%d/fd/%d", getpid(), fd);
	set_joined("LD_PRELOAD", getenv("LD_PRELOAD"), path);
	set_joined("ASAN_OPTIONS", "verify_asan_link_order=0", getenv("ASAN_OPTIONS"));
	return EXIT_SUCCESS;
}

/* Binding to an empty name makes the kernel choose an abstract one. */
static int listen_for_processes(struct session *s)
{
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	struct sockaddr_un address = { AF_UNIX };
	char setting[sizeof(s->token) + sizeof(address.sun_path)];
	socklen_t size = sizeof(address);
	uint64_t secret[2];

	add_fd(s, fd, 0);
	if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address.sun_family)) ||
	    listen(fd, SOMAXCONN) || getsockname(fd, (struct sockaddr *)&address, &size) ||
	    getrandom(secret, sizeof(secret), 0) != sizeof(secret))
		return complain("cannot create a socket: %m");
	snprintf(s->token, sizeof(s->token), "%016" PRIx64 "%016" PRIx64, secret[0], secret[1]);
	snprintf(setting, sizeof(setting), "%s%s", s->token, address.sun_path + 1);
	set_joined(WATCH_ADDRESS_ENV, setting, NULL);
	return EXIT_SUCCESS;
}

static int catch_signals_on_fd(struct session *s, sigset_t *before)
{
	static const int signals[] = {
		SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2
	};
	sigset_t set;

	sigemptyset(&set);
	for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
		sigaddset(&set, signals[i]);
	signal(SIGCHLD, SIG_DFL);
	add_fd(s, signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK), 0);
	/* A closed pipe must not end this before the command. */
	sigaddset(&set, SIGPIPE);
	sigprocmask(SIG_BLOCK, &set, before);
	return s->fds[SIGNALS].fd < 0 ? complain("cannot create a signalfd: %m") : EXIT_SUCCESS;
}

static int spawn(struct session *s, char **argv, const sigset_t *mask)
{
	posix_spawnattr_t attributes;

	prctl(PR_SET_CHILD_SUBREAPER, 1);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
	posix_spawnattr_setsigmask(&attributes, mask);
	errno = posix_spawnp(&s->command, argv[0], NULL, &attributes, argv, environ);
	posix_spawnattr_destroy(&attributes);
	if (errno) {
		const int status = errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;

		complain("cannot run %s: %m", argv[0]);
		return status;
	}
	allow_many_files();
	/* libdw would download symbols while the program waits. */
	unsetenv("DEBUGINFOD_URLS");
	return EXIT_SUCCESS;
}

/* A signal from the terminal has reached the command too. Once that has ended, any ends the wait. */
static void handle_signals(struct session *s)
{
	struct signalfd_siginfo info;
	int status;
	pid_t pid;

	while (read(s->fds[SIGNALS].fd, &info, sizeof(info)) > 0) {
		if (info.ssi_signo == SIGCHLD)
			continue;
		if (!s->command)
			s->over = true;
		else if (info.ssi_code != SI_KERNEL)
			kill(s->command, (int)info.ssi_signo);
	}
	while ((pid = waitpid(-1, &status, WNOHANG)) > 0) {
		if (pid == s->command) {
			s->command = 0;
			s->status = status;
		}
	}
	s->over |= pid < 0;
}

/* Returns false once the connection has ended. */
static bool receive(struct session *s, size_t index)
{
	static struct watch_message message;
	const ssize_t header = offsetof(struct watch_message, text);
	ssize_t size;

	while ((size = recv(s->fds[index].fd, &message, sizeof(message), MSG_DONTWAIT)) >= header &&
	       !memcmp(message.token, s->token, sizeof(message.token))) {
		message.call[sizeof(message.call) - 1] = '\0';
		message.text[size > header ? size - header - 1 : 0] = '\0';
		watch_handle(&s->watch, &s->processes[index], &message, size - header);
		if (message.event == WATCH_USED || message.event == WATCH_BLOCKED)
			send(s->fds[index].fd, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
	}
	return size < 0 && errno == EAGAIN;
}

static void receive_from(struct session *s, size_t first)
{
	size_t kept = first;

	for (size_t i = first; i < s->count; i++) {
		if (receive(s, i)) {
			s->fds[kept] = s->fds[i];
			s->processes[kept++] = s->processes[i];
		} else {
			watch_process_ended(&s->watch, &s->processes[i]);
			close(s->fds[i].fd);
		}
	}
	s->count = kept;
}

/* Older processes come first, so that one that has ended does not add to a later one's peak. */
static void receive_all(struct session *s)
{
	int fd;

	receive_from(s, FIRST_PROCESS);
	while ((fd = accept4(s->fds[LISTENER].fd, NULL, NULL, SOCK_CLOEXEC)) >= 0) {
		struct ucred peer = {};

		getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) });
		add_fd(s, fd, peer.pid);
		receive_from(s, FIRST_PROCESS);
	}
}

static void follow(struct session *s)
{
	bool told = false;

	while (!s->over) {
		if (!poll(s->fds, s->count, s->command || told ? -1 : NOTICE_MS)) {
			fputs("gmm watch: waiting for the processes that the command has left running; "
			      "interrupt to stop\n",
			      stderr);
			told = true;
		}
		handle_signals(s);
		receive_all(s);
	}
}

/* Ends as the command did, without a core dump of its own. */
static int pass_on(int status)
{
	sigset_t set;

	if (!WIFSIGNALED(status))
		return WEXITSTATUS(status);
	setrlimit(RLIMIT_CORE, &(struct rlimit){});
	signal(WTERMSIG(status), SIG_DFL);
	sigemptyset(&set);
	sigaddset(&set, WTERMSIG(status));
	raise(WTERMSIG(status));
	sigprocmask(SIG_UNBLOCK, &set, NULL);
	return 128 + WTERMSIG(status);
}

static int finish(struct session *s, const struct args *args, FILE *report)
{
	FILE *to = report ?: args->json ? stdout : stderr;

	if (args->json) {
		json_t *summary = or_exit(summary_json(&s->watch, s->status));

		json_dumpf(summary, to, JSON_ENSURE_ASCII);
		fputc('\n', to);
		json_decref(summary);
	} else {
		print_summary(&s->watch);
	}
	if (to != stderr && (fflush(to) || ferror(to)))
		return complain("cannot write the report: %m");
	return json_object_size(s->watch.faults) ? EXIT_FAULT : pass_on(s->status);
}

int cmd_watch(const struct args *args)
{
	FILE *report = args->report ? fopen(args->report, "we") : NULL;
	struct session s = {};
	sigset_t mask;
	int status;

	if (args->report && !report)
		return complain("cannot create %s: %m", args->report);
	watch_init(&s.watch, report && !args->json ? report : stderr);
	if (args->repair)
		set_joined(WATCH_REPAIR_ENV, "1", NULL);
	else
		unsetenv(WATCH_REPAIR_ENV);
	status = preload_shim()				?:
			 catch_signals_on_fd(&s, &mask) ?:
			 listen_for_processes(&s)	?:
							  spawn(&s, args->operands, &mask);
	if (!status) {
		follow(&s);
		status = finish(&s, args, report);
	}

	for (size_t i = 0; i < s.count; i++)
		json_decref(s.processes[i].pins);
	free(s.fds);
	free(s.processes);
	watch_release(&s.watch);
	if (report)
		fclose(report);
	return status;
}
