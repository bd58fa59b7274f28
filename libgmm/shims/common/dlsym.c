// SPDX-License-Identifier: MIT
/*
 * The CUDA runtime opens the driver with dlopen(), so dlsym() has to be intercepted too.
 *
 * The meaning of RTLD_NEXT and RTLD_DEFAULT depends on the caller, which the C library identifies
 * by the return address. So this dlsym() only picks a function and jumps to it, leaving no frame.
 * Sanitizers and allocators call it before they are initialised, so for a name that is not the
 * driver's it calls nothing that they could have replaced.
 */
#include <dlfcn.h>
#include <stdatomic.h>

#include "intercept.h"

typedef void *dlsym_fn(void *handle, const char *symbol);

dlsym_fn *pick_dlsym(const void *handle, const char *symbol);

#if defined(__x86_64__)
#define FIRST_GLIBC "GLIBC_2.2.5"
#define PICK_AND_JUMP                  \
	"endbr64\n"                    \
	"sub $24, %rsp\n"              \
	".cfi_adjust_cfa_offset 24\n"  \
	"mov %rdi, (%rsp)\n"           \
	"mov %rsi, 8(%rsp)\n"          \
	"call pick_dlsym\n"            \
	"mov (%rsp), %rdi\n"           \
	"mov 8(%rsp), %rsi\n"          \
	"add $24, %rsp\n"              \
	".cfi_adjust_cfa_offset -24\n" \
	"jmp *%rax\n"
#elif defined(__aarch64__)
#define FIRST_GLIBC "GLIBC_2.17"
#define PICK_AND_JUMP                  \
	"hint #34\n" /* bti c */       \
	"stp x29, x30, [sp, #-32]!\n"  \
	".cfi_adjust_cfa_offset 32\n"  \
	".cfi_rel_offset x30, 8\n"     \
	"stp x0, x1, [sp, #16]\n"      \
	"bl pick_dlsym\n"              \
	"mov x16, x0\n"                \
	"ldp x0, x1, [sp, #16]\n"      \
	"ldp x29, x30, [sp], #32\n"    \
	".cfi_adjust_cfa_offset -32\n" \
	".cfi_restore x30\n"           \
	"br x16\n"
#else
#error "the shims support x86-64 and arm64"
#endif

__asm__(".pushsection .text\n"
	".balign 16\n"
	".globl dlsym\n"
	".type dlsym, %function\n"
	"dlsym:\n"
	".cfi_startproc\n" PICK_AND_JUMP ".cfi_endproc\n"
	".size dlsym, . - dlsym\n"
	".popsection\n");

/* Every glibc has this symbol version: in libdl before 2.34, and in libc since. */
static dlsym_fn *libc_dlsym(void)
{
	static dlsym_fn *_Atomic found;

	if (!found)
		found = dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
	return found;
}

/* Another preloaded library may intercept dlsym() as well. */
static dlsym_fn *next_dlsym(void)
{
	static dlsym_fn *_Atomic found;

	if (!found)
		found = libc_dlsym()(RTLD_NEXT, "dlsym");
	return found;
}

void *driver_symbol(const char *symbol)
{
	static void *_Atomic driver;

	if (!driver)
		driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
	return driver ? libc_dlsym()(driver, symbol) : NULL;
}

/* A plugin's driver is outside the global scope. */
void *next_symbol(const char *symbol)
{
	return libc_dlsym()(RTLD_NEXT, symbol) ?: driver_symbol(symbol);
}

/* Fails as the lookup would have without the shim, whose export has nothing to forward to. */
static void *find_nothing(void *handle, const char *symbol)
{
	/* Prevent a tail call: RTLD_NEXT must be relative to the shim. */
	void *volatile none = libc_dlsym()(RTLD_NEXT, symbol);

	return none;
}

static void *find_and_wrap(void *handle, const char *symbol)
{
	void *function = next_dlsym()(handle, symbol);

	if (function == intercept_export(symbol) && !next_symbol(symbol))
		return find_nothing(handle, symbol);
	return function ? intercept_wrap(symbol, function) : NULL;
}

static bool is_intercepted(const char *symbol)
{
	return symbol && symbol[0] == 'c' && symbol[1] == 'u' && symbol[2] >= 'A' &&
	       symbol[2] <= 'Z' && intercept_export(symbol);
}

/*
 * RTLD_DEFAULT finds the shim's exports without help, and so does RTLD_NEXT for a caller that
 * precedes the shim. A caller that follows the shim has been called by it.
 */
__attribute__((used)) dlsym_fn *pick_dlsym(const void *handle, const char *symbol)
{
	if (!is_intercepted(symbol))
		return next_dlsym();
	if (handle != RTLD_NEXT && handle != RTLD_DEFAULT)
		return find_and_wrap;
	return next_symbol(symbol) ? next_dlsym() : find_nothing;
}
