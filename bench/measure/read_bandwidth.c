/* Prints the GB/s at which the given number of threads read 512 MB, at best. */

#include "gauge.h"

#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>

enum { bytes = 512 << 20, passes = 5, mostStreams = 8 };
typedef long Line __attribute__((vector_size(64)));

struct Share {
  const Line *lines;
  size_t count, streams;
};

/* A core may need several streams to keep the memory busy. */
static void *readShare(void *argument) {
  const struct Share *share = argument;
  size_t length = share->count / share->streams;
  Line sum = {0};
  for (size_t i = 0; i < length; ++i)
    for (size_t stream = 0; stream < share->streams; ++stream)
      sum ^= share->lines[stream * length + i];
  __asm__ volatile("" : : "m"(sum));
  return NULL;
}

int main(int argc, char **argv) {
  long count = readThreadCount(argc, argv);
  Line *lines = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (lines == MAP_FAILED)
    return 1;
  madvise(lines, bytes, MADV_HUGEPAGE);
  for (size_t i = 0; i < bytes / sizeof(Line); ++i)
    lines[i] += (long)i;

  pthread_t threads[mostThreads];
  struct Share shares[mostThreads];
  size_t each = bytes / sizeof(Line) / count;
  double best = 0;
  for (size_t streams = 1; streams <= mostStreams; streams *= 2) {
    for (int pass = 0; pass < passes; ++pass) {
      double start = now();
      for (long i = 0; i < count; ++i) {
        shares[i] = (struct Share){lines + i * each, each, streams};
        pthread_create(&threads[i], NULL, readShare, &shares[i]);
      }
      for (long i = 0; i < count; ++i)
        pthread_join(threads[i], NULL);
      double rate = 1e-9 * bytes / (now() - start);
      best = rate > best ? rate : best;
    }
  }
  printf("%f\n", best);
  return 0;
}
