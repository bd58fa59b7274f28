// SPDX-License-Identifier: MIT
/*
 * Checks the driver, each GPU and a context. A faulty driver can hang or crash its caller, so every
 * call into it runs in a child process.
 */
#include <errno.h>
#include <glob.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "doctor.h"

#define TIMEOUT_SECONDS 60
#define MAX_GPUS 256
#define FULL_SUPPORT_VERSION 12040
#define FIND_LIBCUDA "echo $LD_LIBRARY_PATH; /sbin/ldconfig -p | grep libcuda.so"
#define RELEASE(version) (version) / 1000, (version) % 1000 / 10

/* Values of CUresult. */
enum {
	STUB_LIBRARY = 34,
	NO_DEVICE = 100,
	SYSTEM_NOT_READY = 802,
	DRIVER_MISMATCH = 803,
	COMPAT_NOT_SUPPORTED = 804,
};

struct child {
	const char *check;
	pid_t pid;
	int fd;
	double deadline;
};

static struct child start_child(const char *check, json_t *(*probe)(const char *), const char *arg)
{
	int channel[2];
	pid_t pid = pipe(channel) ? -1 : fork();

	if (pid < 0)
		exit(complain("cannot start a process: %m"));
	if (!pid) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		setrlimit(RLIMIT_CORE, &(struct rlimit){});
		/* What a driver prints must not get into the report. */
		dup2(STDERR_FILENO, STDOUT_FILENO);
		_exit(!!json_dumpfd(probe(arg), channel[1], 0));
	}
	close(channel[1]);
	return (struct child){ check, pid, channel[0], now() + TIMEOUT_SECONDS };
}

static void advise_log(json_t *f)
{
	add_remedy(f, "See what the driver says:", "nvidia-smi; sudo dmesg | grep NVRM");
}

static json_t *finish_child(struct child child)
{
	double left = child.deadline - now();
	int status = 0;
	json_t *f;

	if (!poll(&(struct pollfd){ child.fd, POLLIN }, 1, left > 0 ? (int)(left * 1000) : 0)) {
		/* It may be stuck in the kernel, so it is not waited for. */
		kill(child.pid, SIGKILL);
		close(child.fd);
		f = finding(child.check, FAILED, "hung", "the driver did not respond in %d seconds",
			    TIMEOUT_SECONDS);
	} else {
		f = json_loadfd(child.fd, JSON_DISABLE_EOF_CHECK, NULL);
		close(child.fd);
		waitpid(child.pid, &status, 0);
		if (f)
			return f;
		f = finding(child.check, FAILED, "crashed", "the process that tried it died: %s",
			    WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited");
	}
	set_consequence(f, "A program that uses it may hang or crash too.");
	advise_log(f);
	return f;
}

/* Counts NVIDIA's display controllers, and those of them that are bound to its own driver. */
static void count_cards(unsigned int *cards, unsigned int *bound)
{
	char path[PATH_MAX], driver[PATH_MAX];
	glob_t devices;

	*cards = *bound = 0;
	if (glob("/sys/bus/pci/devices/*", 0, NULL, &devices))
		return;
	for (char **device = devices.gl_pathv; *device; device++) {
		snprintf(path, sizeof(path), "%s/vendor", *device);
		if (strcmp(line_of(path), "0x10de") != 0)
			continue;
		snprintf(path, sizeof(path), "%s/class", *device);
		if (strncmp(line_of(path), "0x03", 4) != 0)
			continue;
		++*cards;
		snprintf(path, sizeof(path), "%s/driver", *device);
		*bound += realpath(path, driver) && !strcmp(basename(driver), "nvidia");
	}
	globfree(&devices);
}

static json_t *no_gpu(const struct gmm_driver_info *info)
{
	const char *visible = getenv("CUDA_VISIBLE_DEVICES");
	json_t *f;

	if (info->error == NO_DEVICE && visible) {
		f = finding("driver", ABSENT, "hidden",
			    "the driver finds no GPU, with CUDA_VISIBLE_DEVICES=%s",
			    shell_quote(visible));
		add_remedy(f, "To use them all:", "unset CUDA_VISIBLE_DEVICES");
	} else {
		f = finding("driver", ABSENT, info->error == NO_DEVICE ? "no-gpu" : "no-driver",
			    "%s", gmm_last_error());
		if (in_container())
			add_remedy(f, "If the host has GPUs, start the container with them:",
				   "docker run --gpus all ...");
		else
			add_remedy(f, "If this lists a GPU, install NVIDIA's driver:",
				   "lspci -d 10de:");
	}
	set_consequence(f, "Everything runs on the host backend.");
	return f;
}

static json_t *init_failed(const struct gmm_driver_info *info)
{
	json_t *f = finding("driver", FAILED, "no-start", "%s", gmm_last_error());

	switch (info->error) {
	case 0:
	case STUB_LIBRARY:
		add_remedy(
			f,
			"libcuda.so.1 must be the driver's own, which \"--gpus all\" gives a container. See which are found:",
			FIND_LIBCUDA);
		break;
	case SYSTEM_NOT_READY:
		add_remedy(f, "A machine with NVSwitches needs its fabric manager:",
			   "sudo systemctl start nvidia-fabricmanager");
		break;
	case DRIVER_MISMATCH:
		add_remedy(f, "The library and the kernel's driver differ, as after an upgrade:",
			   "sudo reboot");
		break;
	case COMPAT_NOT_SUPPORTED:
		add_remedy(f, "Take the \"compat\" library out of the search path:", FIND_LIBCUDA);
		break;
	default:
		advise_log(f);
	}
	set_consequence(f, "gmm_open() fails, unless GMM_DEVICE=host is set.");
	return f;
}

static json_t *probe_driver(const char *unused)
{
	struct gmm_driver_info info = { .size = sizeof(info) };
	int ret = gmm_driver_query(&info);
	json_t *f;

	if (ret) {
		f = ret == -ENOENT ? no_gpu(&info) : init_failed(&info);
	} else if (info.version < FULL_SUPPORT_VERSION) {
		f = finding("driver", LIMITED, "old", "CUDA %u.%u, with %u GPU%s",
			    RELEASE(info.version), info.gpus, plural(info.gpus));
		set_consequence(f, "Storage and I/O need CUDA 12.2. Before 12.4, a kernel's "
				   "arguments are not checked against its image.");
		add_remedy(f, "Upgrade NVIDIA's driver to release 550 or later. This shows yours:",
			   "cat /proc/driver/nvidia/version");
	} else {
		f = finding("driver", OK, NULL, "CUDA %u.%u, with %u GPU%s", RELEASE(info.version),
			    info.gpus, plural(info.gpus));
	}
	set_fact(f, "version", info.version ? json_integer(info.version) : json_null());
	set_fact(f, "gpus", json_integer(info.gpus));
	set_fact(f, "error", json_integer(info.error));
	return f;
}

/* A fill with eight different bytes runs one of libgmm's kernels. gmm_close() frees the rest. */
static int fill_and_fetch(struct gmm *gmm, uint64_t pattern, uint64_t *fetched)
{
	struct gmm_tensor on_device = {
		.dtype = GMM_U64, .ndim = 1, .shape = { 2 }, .strides = { 1 }
	};
	struct gmm_tensor on_host = on_device;
	struct gmm_stream *stream;
	void *address;
	int ret = gmm_stream_create(gmm, NULL, &stream);

	if (!ret)
		ret = gmm_alloc(gmm, 16, GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE),
				&on_device.id);
	if (!ret)
		ret = gmm_alloc(gmm, 16, NULL, &on_host.id);
	if (!ret)
		ret = gmm_fill(stream, &on_device, &pattern);
	if (!ret)
		ret = gmm_copy(stream, &on_host, &on_device);
	if (!ret)
		ret = gmm_stream_sync(stream);
	if (!ret)
		ret = gmm_address(gmm, on_host.id, &address);
	if (!ret)
		*fetched = ((uint64_t *)address)[1];
	return ret;
}

static json_t *probe_gpu(const char *device)
{
	uint64_t pattern = 0x0123456789abcdef, fetched = 0;
	struct gmm_info info = { .size = sizeof(info) };
	struct gmm *gmm = NULL;
	json_t *f;
	int ret = gmm_open(GMM_OPTS(gmm_opts, .device = device, .flags = GMM_OPEN_NO_MODULE), &gmm);

	if (!ret)
		ret = gmm_query(gmm, &info);
	if (!ret)
		ret = fill_and_fetch(gmm, pattern, &fetched);
	if (ret == -EOPNOTSUPP) {
		f = finding("gpu", FAILED, "no-kernels", "%s", gmm_last_error());
		set_consequence(f, "Storage and I/O work on it, but fills and casts fail.");
		add_remedy(f, "Find its compute capability:",
			   "nvidia-smi --query-gpu=name,compute_cap --format=csv");
		add_remedy(f, "Build libgmm for that, such as 8.9, in gmm's source:",
			   "make clean && make CUDA_ARCHS=89");
	} else if (ret || fetched != pattern) {
		f = finding("gpu", FAILED, "unusable", "%s%s", ret ? "" : device,
			    ret ? gmm_last_error() :
				  " returned data that differs from what was written");
		set_consequence(f, "A program that chooses it fails.");
		advise_log(f);
	} else {
		f = finding("gpu", OK, NULL, "%s, %s", device, info.model);
	}
	if (info.model)
		set_fact(f, "model", path_json(info.model));
	gmm_close(gmm);
	return f;
}

/* Checks them in parallel, since the driver can take seconds to start in each process. */
static void check_each_gpu(json_t *findings, json_int_t count)
{
	struct child children[MAX_GPUS];
	char device[16];

	count = count < MAX_GPUS ? count : MAX_GPUS;
	for (int i = 0; i < count; i++) {
		snprintf(device, sizeof(device), "cuda:%d", i);
		children[i] = start_child("gpu", probe_gpu, device);
	}
	for (int i = 0; i < count; i++) {
		json_t *f = finish_child(children[i]);

		set_fact(f, "device", json_sprintf("cuda:%d", i));
		append_json(findings, f);
	}
}

bool check_gpus(json_t *findings)
{
	unsigned int cards, bound;
	json_t *f, *gpus;

	/* NVIDIA's library would load its module. */
	count_cards(&cards, &bound);
	if (cards && !bound) {
		f = finding("driver", ABSENT, "not-loaded",
			    "the PCI bus has %u GPU%s, but none is bound to NVIDIA's module", cards,
			    plural(cards));
		set_consequence(f, "Until one is, everything runs on the host backend.");
		add_remedy(f, "Install NVIDIA's driver, and load it:", "sudo modprobe nvidia");
		append_json(findings, f);
		return false;
	}
	f = finish_child(start_child("driver", probe_driver, NULL));
	append_json(findings, f);
	gpus = json_object_get(json_object_get(f, "facts"), "gpus");
	check_each_gpu(findings, json_integer_value(gpus));
	return gpus;
}

static json_t *probe_context(const char *unused)
{
	struct gmm_info info = { .size = sizeof(info) };
	struct gmm *gmm = NULL;
	json_t *f;

	/* Opening a stale node would make the kernel look for a module to load. */
	if (gmm_open(GMM_OPTS(gmm_opts, .flags = GMM_OPEN_NO_MODULE), &gmm) ||
	    gmm_query(gmm, &info)) {
		f = finding("context", FAILED, "no-open", "%s", gmm_last_error());
		set_consequence(f, "A program that opens a context with the defaults fails.");
		add_remedy(f, "To run on the host, without other settings:",
			   "unset GMM_DEBUG; export GMM_DEVICE=host");
	} else {
		f = finding("context", OK, NULL, "opens on %s, with %u thread%s", info.device,
			    info.threads, plural(info.threads));
		set_fact(f, "device", json_string(info.device));
		set_fact(f, "threads", json_integer(info.threads));
	}
	gmm_close(gmm);
	return f;
}

json_t *check_context(bool start_driver)
{
	const char *device = getenv("GMM_DEVICE");

	if (!start_driver && (!device || !*device || !strncmp(device, "cuda", 4)))
		return finding("context", ABSENT, "not-tried",
			       "not tried, since the driver is unavailable");
	return finish_child(start_child("context", probe_context, NULL));
}
