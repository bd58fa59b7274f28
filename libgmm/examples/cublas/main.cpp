// SPDX-License-Identifier: MIT
/* Starts the server in each of three ways, each time as a new process, and compares them. */
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "example.h"

namespace fs = std::filesystem;

static const char usage[] =
	"Usage: cublas FOLDER [STEP]\n"
	"\n"
	"Generates a model in FOLDER, runs these steps, and compares their outputs and times:\n"
	"\n"
	"  save     capture graphs and save them; needs LD_PRELOAD=libgmm_record.so\n"
	"  capture  only capture them\n"
	"  load     load them, or capture them if the file is incompatible\n";

static const std::map<std::string, Start> steps = { { "save", Start::CAPTURE_AND_SAVE },
						    { "capture", Start::CAPTURE },
						    { "load", Start::LOAD } };

constexpr double TARGET = 0.1;
/* The CPU adds in another order. */
constexpr double TOLERANCE = 1e-3;

static void run_step(const fs::path &dir, const std::string &step)
{
	Served served = serve(steps.at(step), dir / "model.safetensors", dir / "graphs.gmm");
	const fs::path path = dir / (step + ".txt");
	std::ofstream report(path);

	/* Enough digits for a float to round-trip. */
	report.precision(9);
	report << served.loaded << ' ' << served.seconds << '\n';
	for (float value : served.outputs)
		report << value << '\n';
	if (!report.flush())
		throw std::runtime_error("cannot write " + path.string());
}

static void spawn_step(std::string dir, std::string step)
{
	char name[] = "cublas", *argv[] = { name, dir.data(), step.data(), nullptr };
	pid_t child;
	int status;

	/* The dynamic linker finds it where it finds libgmm. */
	if (step == "save")
		setenv("LD_PRELOAD", "libgmm_record.so", 1);
	else
		unsetenv("LD_PRELOAD");
	if (int error = posix_spawn(&child, "/proc/self/exe", nullptr, nullptr, argv, environ))
		throw std::runtime_error("cannot start step \"" + step + "\": " + strerror(error));
	if (waitpid(child, &status, 0) != child || status)
		throw std::runtime_error("step \"" + step + "\" has failed");
}

static Served run_and_check(const fs::path &dir, const std::string &step, const Floats &expected)
{
	Served served{ false, 0, Floats(expected.size()) };

	spawn_step(dir, step);
	std::ifstream report(dir / (step + ".txt"));
	report >> served.loaded >> served.seconds;
	for (size_t i = 0; i < expected.size(); i++)
		if (!(report >> served.outputs[i]) ||
		    std::abs(served.outputs[i] - expected[i]) > TOLERANCE)
			throw std::runtime_error("step \"" + step + "\": output " +
						 std::to_string(i) + " is not what the CPU gets");
	return served;
}

static void compare(const fs::path &dir)
{
	fs::create_directories(dir);
	write_model(dir / "model.safetensors");

	const Floats expected = expected_outputs();
	/* The first also brings the libraries into the page cache, for both of the others. */
	const Served saved = run_and_check(dir, "save", expected);
	const Served captured = run_and_check(dir, "capture", expected);
	const Served loaded = run_and_check(dir, "load", expected);
	const double ratio = loaded.seconds / captured.seconds;

	if (!loaded.loaded)
		throw std::runtime_error(
			"the graphs were not loaded, so there is nothing to compare");
	if (loaded.outputs != saved.outputs)
		throw std::runtime_error(
			"the loaded graphs and the saved ones give different outputs");
	printf("The loaded graphs give the same %zu outputs as the saved ones.\n", expected.size());
	puts("From an open device, with the weights, until each graph has run once:");
	printf("  warm-up and capture %9.1f ms\n", captured.seconds * 1e3);
	printf("  load and test       %9.1f ms\n", loaded.seconds * 1e3);
	printf("  ratio %.3f, target %.1f: %s\n", ratio, TARGET,
	       ratio <= TARGET ? "met" : "MISSED");
}

int main(int argc, char **argv)
try {
	if (argc == 2 && !strcmp(argv[1], "--help")) {
		fputs(usage, stdout);
	} else if (argc == 2 && argv[1][0] != '-') {
		compare(argv[1]);
	} else if (argc == 3 && steps.count(argv[2])) {
		run_step(argv[1], argv[2]);
	} else {
		fputs(usage, stderr);
		return 2;
	}
	return EXIT_SUCCESS;
} catch (const std::exception &error) {
	fprintf(stderr, "cublas: %s\n", error.what());
	return EXIT_FAILURE;
}
