// SPDX-License-Identifier: MIT
/* gmm doctor: runs each check, and prints the findings. */
#include "doctor.h"

static void run_checks(const struct args *args, json_t *findings)
{
	const char *value = getenv("GMM_DEBUG");
	char *debug = or_exit(strdup(value ?: ""));
	bool start_driver;

	/* The driver would keep the kernels that it compiles under ~/.nv. */
	setenv("CUDA_CACHE_DISABLE", "1", 1);
	/* An invalid value makes every gmm_open() fail, so only the last check may see it. */
	unsetenv("GMM_DEBUG");

	check_module(findings);
	append_json(findings, check_memlock());
	append_json(findings, check_huge_pages());
	start_driver = check_gpus(findings);
	append_json(findings, check_direct_io(args->operands[0]));
	append_json(findings, check_shared_cache(SHARED_OPTS(args)));

	if (setenv("GMM_DEBUG", debug, 1))
		exit(out_of_memory());
	free(debug);
	append_json(findings, check_context(start_driver));
}

int cmd_doctor(const struct args *args)
{
	json_t *findings = json_array(), *one;
	bool failed = false;
	size_t i;

	run_checks(args, findings);
	json_array_foreach(findings, i, one) {
		failed |= has_failed(one);
		if (!args->json)
			print_finding(one);
	}
	if (args->json && print_json(json_pack("{s:b, s:O}", "ok", !failed, "checks", findings)))
		failed = true;
	json_decref(findings);
	return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
