/* Prints the GFLOP/s of back-to-back FMAs on the given number of threads, or
   with -DIN_BF16 those of dot products of bf16. */

#include "gauge.h"

#include <pthread.h>
#include <stdio.h>

#ifdef __AVX512F__
enum { lanes = 16 };
#else
enum { lanes = 8 };
#endif
#if defined(IN_BF16) && defined(__AVX512BF16__)
enum { products = 2 };
#else
enum { products = 1 };
#endif
enum { chains = 12, steps = 50000000 };
typedef float Vector __attribute__((vector_size(4 * lanes)));

static void *spin(void *unused) {
  Vector sums[chains], factor = {0};
  __asm__("" : "+v"(factor));
  for (int i = 0; i < chains; ++i)
    sums[i] = factor + (float)i;
  for (int step = 0; step < steps; ++step) {
#pragma clang loop unroll(full)
    for (int i = 0; i < chains; ++i) {
      if (products == 2)
        __asm__("vdpbf16ps %1, %1, %0" : "+v"(sums[i]) : "v"(factor));
      else
        sums[i] += factor * sums[i];
      __asm__ volatile("" : "+v"(sums[i]));
    }
  }
  return unused;
}

int main(int argc, char **argv) {
  long count = readThreadCount(argc, argv);
  pthread_t threads[mostThreads];
  double start = now();
  for (long i = 0; i < count; ++i)
    pthread_create(&threads[i], NULL, spin, NULL);
  for (long i = 0; i < count; ++i)
    pthread_join(threads[i], NULL);
  printf("%f\n", 2e-9 * products * lanes * chains * steps * (double)count /
                     (now() - start));
  return 0;
}
