/* What the programs that measure a limit of the machine share. */

#ifndef MOD_BENCH_GAUGE_H
#define MOD_BENCH_GAUGE_H

#include <stdlib.h>
#include <time.h>

enum { mostThreads = 1024 };

/* The first argument, or 1. Exits if it is out of range. */
static inline long readThreadCount(int argc, char **argv) {
  long count = argc > 1 ? strtol(argv[1], NULL, 10) : 1;
  if (count < 1 || count > mostThreads)
    exit(1);
  return count;
}

/* In seconds. */
static inline double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

#endif /* MOD_BENCH_GAUGE_H */
