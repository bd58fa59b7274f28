/* SPDX-License-Identifier: GPL-2.0 */
/* System helpers for the tests. Nothing here depends on gmm. */
#ifndef TESTS_KMOD_UTIL_H
#define TESTS_KMOD_UTIL_H

#include <err.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/types.h>
#include <unistd.h>

#define PAGE ((size_t)getpagesize())
#define MIB ((size_t)1 << 20)
#define HUGE_PAGE (2 * MIB)
#define PROT_RW (PROT_READ | PROT_WRITE)

/* For a setup step. Its failure still fails the test. */
#define MUST(condition) \
	((condition) ? (void)0 : err(1, "%s:%d: %s", __FILE__, __LINE__, #condition))

/* Waits up to ten seconds for @condition, and returns whether it became true. */
#define EVENTUALLY(condition)                                          \
	({                                                             \
		double deadline_ = seconds() + 10;                     \
		bool met_;                                             \
		while (!(met_ = (condition)) && seconds() < deadline_) \
			usleep(1000);                                  \
		met_;                                                  \
	})

double seconds(void);

/* In a guest of scripts/guest the whole system is ours, and is thrown away afterwards. */
bool in_guest(void);
bool write_text(const char *path, const char *text);
/* Changes a system-wide setting in a guest, and does nothing anywhere else. */
void guest_setting(const char *path, const char *text);
/* The number after @key on the first line that starts with it, or -1. */
long read_number(const char *path, const char *key);

/* This process's VmPin, in bytes. */
long vm_pin(void);
/* The whole system's pins, in pages. Needs root. */
long system_pins(void);

/*
 * Returns a free address far from where the kernel places mappings by itself, so that no other
 * thread's mapping lands there while a test has it unmapped.
 */
void *address_aside(size_t size);
/* Maps anonymous memory read-write and writes to each page. With an @addr, uses MAP_FIXED. */
char *map_private(void *addr, size_t size);
/* Like map_private(), for a shared mapping of @fd. */
char *map_shared(void *addr, size_t size, int fd);
int make_memfd(size_t size);
void punch(int fd, size_t offset, size_t size);
/* Returns NULL if no such page is free. @fd is -1 for anonymous memory. */
char *map_hugetlb(int flags, int fd);

/* Drops root, and every capability with it. */
void become(uid_t uid);
/* Returns the child's exit status, or 128 plus the signal that killed it. */
int wait_for(pid_t child);

#endif /* TESTS_KMOD_UTIL_H */
