// SPDX-License-Identifier: MIT
/* Adds the data from /proc to a sample. A process may exit at any point, and is then skipped. */
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gmmstat.h"

struct status {
	int64_t uid, vm_pin; /* or -1 */
	uint64_t pid; /* for a thread, the pid of its process */
	uint64_t own_pid; /* in its own PID namespace */
	int depth; /* the depth of its PID namespace below that of /proc */
};

FILE *proc_open(int dir, const char *name)
{
	int fd = openat(dir, name, O_RDONLY | O_CLOEXEC);
	FILE *file = fd < 0 ? NULL : fdopen(fd, "r");

	if (!file && fd >= 0)
		close(fd);
	return file;
}

DIR *proc_list(int dir, const char *name)
{
	int fd = openat(dir, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	DIR *list = fd < 0 ? NULL : fdopendir(fd);

	if (!list && fd >= 0)
		close(fd);
	return list;
}

void proc_read_lines(int dir, const char *name, void (*parse)(char *line, void *arg), void *arg)
{
	FILE *file = proc_open(dir, name);
	char *line = NULL;
	size_t size;

	if (!file)
		return;
	while (getline(&line, &size, file) > 0) {
		line[strcspn(line, "\n")] = '\0';
		parse(line, arg);
	}
	free(line);
	fclose(file);
}

/* Returns the text after @key if the line starts with it, or NULL. */
static char *after(char *line, const char *key)
{
	return strncmp(line, key, strlen(key)) != 0 ? NULL : line + strlen(key);
}

static void parse_status(char *line, void *arg)
{
	struct status *status = arg;
	char *value;

	if ((value = after(line, "Uid:"))) {
		status->uid = strtoll(value, NULL, 10);
	} else if ((value = after(line, "VmPin:"))) {
		status->vm_pin = strtoll(value, NULL, 10) * 1024;
	} else if ((value = after(line, "Tgid:"))) {
		status->pid = status->own_pid = strtoull(value, NULL, 10);
	} else if ((value = after(line, "NStgid:"))) {
		for (status->depth = -1; *value == '\t'; status->depth++)
			status->own_pid = strtoull(value + 1, &value, 10);
	}
}

static struct status read_status(int dir, const char *name)
{
	struct status status = { -1, -1 };

	proc_read_lines(dir, name, parse_status, &status);
	return status;
}

/* If cgroup v1 has the memory controller, that hierarchy takes precedence. */
static void parse_cgroup(char *line, void *arg)
{
	char **cgroup = arg, *controllers = strchr(line, ':'), *path;

	if (!controllers || !(path = strchr(++controllers, ':')))
		return;
	*path++ = '\0';
	if (strstr(controllers, "memory") || (!*controllers && !*cgroup)) {
		free(*cgroup);
		*cgroup = strdup(path);
	}
}

/* A name may contain newlines. */
void proc_read_name(int dir, char name[GMM_LABEL_SIZE])
{
	FILE *file = proc_open(dir, "comm");
	size_t length;

	if (!file)
		return;
	length = fread(name, 1, GMM_LABEL_SIZE - 1, file);
	if (length)
		name[length - 1] = '\0';
	fclose(file);
}

/* A child that has not run the fork handlers, yet or at all, has its parent's pages. */
static bool owns_page(int dir, const struct status *status, const struct gmm_counters *counters)
{
	struct stat ns;

	return counters->pid == status->own_pid &&
	       (!counters->pid_ns || fstatat(dir, "ns/pid", &ns, 0) ||
		counters->pid_ns == ns.st_ino);
}

static void add_page(struct process *process, const struct page *page)
{
	struct source *source = process_add_source(process);

	source->id = page->inode;
	memcpy(source->device, page->counters.device, sizeof(source->device));
	memcpy(source->values, page->counters.values, sizeof(page->counters.values));
}

/* @dir is the directory of a live thread. The name still comes from the main thread, @leader. */
static void identify(struct process *process, const struct status *status, int dir, int leader)
{
	process->uid = status->uid;
	process->vm_pin = status->vm_pin;
	proc_read_name(leader, process->name);
	proc_read_lines(dir, "cgroup", parse_cgroup, &process->cgroup);
}

static int64_t vm_pin_beyond_module(const struct process *process, int64_t vm_pin)
{
	for_each_item(source, process ? process->sources : NULL, process->nr_sources)
		if (vm_pin > 0)
			vm_pin -= (int64_t)source->values[PINNED];
	return vm_pin > 0 ? vm_pin : 0;
}

static void read_process(struct sample *sample, int dir, int leader, uint32_t pid)
{
	struct other_pins other = { { pid }, -1 };
	struct page pages[MAX_PAGES];
	size_t count = pages_read(dir, pages, &sample->bad_pages);
	const struct status status = read_status(dir, "status");
	struct process *process;

	if (status.uid < 0)
		return;
	for_each_item(page, pages, count) {
		if (!owns_page(dir, &status, &page->counters))
			continue;
		if (!strcmp(page->counters.device, GMM_COUNTERS_WATCH))
			other.cuda = (int64_t)page->counters.values[GMM_COUNTER_REGISTERED];
		else
			add_page(sample_add(sample, pid), page);
	}
	process = sample_find(sample, pid);
	if (process)
		identify(process, &status, dir, leader);
	/*
	 * Anyone may read VmPin, but gmm.ko's part of it is known only if we may inspect the
	 * process.
	 */
	if (process || !faccessat(dir, "fd", R_OK, AT_EACCESS))
		other.vm_pin = vm_pin_beyond_module(process, status.vm_pin);
	if (other.cuda >= 0 || other.vm_pin) {
		identify(&other.process, &status, dir, leader);
		sample->others = grow(sample->others, sample->nr_others, sizeof(other));
		sample->others[sample->nr_others++] = other;
	}
	if (sample->has_entries)
		entries_add_mapped(sample, dir, leader, pid);
}

/* True of an exited thread, whose descriptors /proc does not show, and of a kernel thread. */
static bool has_no_exe(int dir, const char *link)
{
	return readlinkat(dir, link, &(char){ 0 }, 1) < 0 && errno == ENOENT;
}

/* A process outlives a main thread that calls pthread_exit(). Returns -1 if no thread is live. */
static int open_live_thread(int dir)
{
	DIR *threads = proc_list(dir, "task");
	const struct dirent *entry;
	int found = -1;

	if (!threads)
		return -1;
	while (found < 0 && (entry = readdir(threads))) {
		char link[sizeof(entry->d_name) + sizeof("/exe")];

		snprintf(link, sizeof(link), "%s/exe", entry->d_name);
		if (*entry->d_name != '.' && !has_no_exe(dirfd(threads), link))
			found = openat(dirfd(threads), entry->d_name,
				       O_PATH | O_DIRECTORY | O_CLOEXEC);
	}
	closedir(threads);
	return found;
}

static void visit(struct sample *sample, uint32_t pid)
{
	char path[32];
	int dir, thread;

	snprintf(path, sizeof(path), "/proc/%u", pid);
	dir = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	if (dir < 0)
		return;
	thread = has_no_exe(dir, "exe") ? open_live_thread(dir) : -1;
	read_process(sample, thread < 0 ? dir : thread, dir, pid);
	if (thread >= 0)
		close(thread);
	close(dir);
}

static void visit_all(struct sample *sample)
{
	DIR *proc = opendir("/proc");
	const struct dirent *entry;

	if (!proc)
		err(EXIT_FAILURE, "cannot list /proc");
	while ((entry = readdir(proc))) {
		uint32_t pid = strtoul(entry->d_name, NULL, 10);

		if (pid)
			visit(sample, pid);
	}
	closedir(proc);
}

static void parse_pins(char *line, void *arg)
{
	int64_t *pages = arg;
	const char *value;

	if ((value = after(line, "nr_foll_pin_acquired ")))
		pages[0] = strtoll(value, NULL, 10);
	else if ((value = after(line, "nr_foll_pin_released ")))
		pages[1] = strtoll(value, NULL, 10);
}

static int64_t kernel_pinned(void)
{
	int64_t pages[2] = { -1, -1 };

	proc_read_lines(AT_FDCWD, "/proc/vmstat", parse_pins, pages);
	if (pages[0] < 0 || pages[1] < 0)
		return -1;
	return pages[0] > pages[1] ? (pages[0] - pages[1]) * getpagesize() : 0;
}

/* The module reports pids in our namespace, which another namespace's /proc would not match. */
static bool proc_is_ours(void)
{
	struct status self = read_status(AT_FDCWD, "/proc/self/status");
	static bool warned;

	if (self.uid >= 0 && !self.depth)
		return true;
	if (!warned)
		warnx("/proc is not this PID namespace's, so libgmm's counters are left out; "
		      "run \"mount -t proc proc /proc\"");
	warned = true;
	return false;
}

uint32_t process_of(uint32_t thread)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/%u/status", thread);
	return (proc_is_ours() ? read_status(AT_FDCWD, path).pid : 0) ?: thread;
}

void proc_read(struct sample *sample)
{
	sample->kernel_pinned = kernel_pinned();
	if (!proc_is_ours())
		return;
	if (sample->pid)
		visit(sample, sample->pid);
	else
		visit_all(sample);
}
