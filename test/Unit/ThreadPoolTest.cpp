//===- ThreadPoolTest.cpp - Sharing ranges of work ------------------------===//

#include "Runtime/ThreadPool.h"

#include <algorithm>
#include <gtest/gtest.h>

TEST(ThreadPool, DoesEveryItemOnce) {
  for (int threads : {1, 2, 5}) {
    mod::runtime::ThreadPool pool(threads);
    for (int items = 0; items < 300; ++items) {
      std::vector<int> visits(items);
      pool.forRanges(items, 1 + items % 7,
                     [&](int thread, int64_t begin, int64_t end) {
                       for (int64_t item = begin; item < end; ++item)
                         visits[item] += thread < threads;
                     });
      ASSERT_EQ(std::ranges::count(visits, 1), items);
    }
  }
}
