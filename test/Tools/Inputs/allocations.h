/* Counts a program's calls of malloc. */

#ifndef MOD_TEST_ALLOCATIONS_H
#define MOD_TEST_ALLOCATIONS_H

#include <stdatomic.h>
#include <stddef.h>

/* NOLINTBEGIN: these are the C library's names. */
void *__libc_malloc(size_t size);
static atomic_int allocations;
void *malloc(size_t size) {
  ++allocations;
  return __libc_malloc(size);
}
/* NOLINTEND */

#endif /* MOD_TEST_ALLOCATIONS_H */
