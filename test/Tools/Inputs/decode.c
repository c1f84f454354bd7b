/* Checks appending, rewinding and generating through the C API. The model has
 * 32 positions and one router, and its 64 outputs serve as logits. */

#ifndef MOD_RUNTIME_H
#include "model.h"
#endif

#include <assert.h>
#include <stdio.h>
#include <string.h>

enum { width = 64, most = 32 };
static mod_session *session;

static mod_status feed(const int32_t *sequences, int64_t batch, int64_t length,
                       int64_t *ids, int64_t wanted, float *values) {
  int64_t ones[2 * most], shape[] = {batch, length};
  int64_t result[] = {batch, wanted, width};
  for (int i = 0; i < 2 * most; ++i)
    ones[i] = 1;
  mod_tensor inputs[] = {{ids, MOD_I64, 2, shape, MOD_HOST},
                         {ones, MOD_I64, 2, shape, MOD_HOST}};
  mod_tensor output = {values, MOD_F32, 3, result, MOD_HOST};
  return mod_session_append(session, sequences, inputs, &output);
}

static int refuses(mod_status status, const char *text) {
  return status == MOD_INVALID_ARGUMENT && strstr(mod_last_error(), text);
}

static int areSame(const float *a, const float *b) {
  int same = 1;
  for (int i = 0; i < width; ++i)
    same &= a[i] == b[i];
  return same;
}

static void checkSequences(void) {
  int64_t ids[most], bad = 5000;
  int32_t seven = 7, both[] = {7, 0}, twice[] = {7, 7};
  float first[width], again[2 * width];
  for (int i = 0; i < most; ++i)
    ids[i] = (7 * i + 3) % width;
  assert(feed(&seven, 1, 20, ids, 0, NULL) == MOD_OK);
  assert(feed(&seven, 1, 1, ids + 20, 1, first) == MOD_OK);
  size_t count = 0, bytes = mod_session_cache_bytes(session);
  const int64_t *taken = mod_session_taken(session, 7, 0, &count);
  assert(1 < count && count < 21 && taken[0] == 0 && taken[count - 1] < 21);

  /* Neither a detour nor a neighbour at another position changes a bit. */
  assert(feed(&seven, 1, 11, ids, 0, NULL) == MOD_OK);
  assert(refuses(feed(&seven, 1, 1, ids, 1, again), "has only 32 positions"));
  assert(mod_session_rewind(session, 7, 20) == MOD_OK);
  assert(refuses(feed(&seven, 1, 1, &bad, 1, again), "index 5000"));
  assert(feed(both, 2, 1, ids + 20, 1, again) == MOD_OK);
  assert(areSame(first, again));
  assert(mod_session_length(session, 7) == 21 &&
         mod_session_length(session, 0) == 1);

  assert(refuses(feed(twice, 2, 1, ids, 1, again), "listed twice"));
  assert(refuses(feed(NULL, 1, 1, ids, 2, again), "at most 1 tokens"));
  assert(refuses(feed(NULL, 1, 0, ids, 0, again), "at least one new token"));
  assert(refuses(mod_session_rewind(session, 7, 22), "it has 21"));
  assert(mod_session_rewind(session, 0, 0) == MOD_OK &&
         mod_session_rewind(session, 7, 1) == MOD_OK);
  assert(mod_session_cache_bytes(session) < bytes / 2);
  mod_session_reset(session);
  assert(mod_session_cache_bytes(session) == 0);
}

struct Text {
  int64_t tokens[2][most];
  int count[2];
};

static int32_t take(void *context, int32_t sequence, int64_t token) {
  struct Text *text = context;
  text->tokens[sequence][text->count[sequence]++] = token;
  return 0;
}

static void checkGenerating(void) {
  const int64_t longer[] = {3, 1, 4, 1, 5}, shorter[] = {9};
  const int64_t *prompts[] = {longer, shorter};
  size_t lengths[] = {5, 1};
  mod_sampling sampling = {12, 1.5F, 20, 0.9F, 41, NULL, 0};
  struct Text together = {0}, alone = {0}, stopped = {0};
  assert(!mod_session_generate(session, prompts, lengths, 2, &sampling, take,
                               &together));
  sampling.seed = 42;
  assert(!mod_session_generate(session, prompts + 1, lengths + 1, 1, &sampling,
                               take, &alone));
  assert(together.count[0] == 12 && alone.count[0] == 12 &&
         !memcmp(together.tokens[1], alone.tokens[0], sizeof alone.tokens[0]));

  sampling = (mod_sampling){12, 1.5F, 20, 0.9F, 41, together.tokens[0], 1};
  assert(!mod_session_generate(session, prompts, lengths, 2, &sampling, take,
                               &stopped));
  assert(stopped.count[0] == 1 && stopped.count[1] > 1 &&
         stopped.tokens[1][1] == together.tokens[1][1]);
  sampling.top_p = 2;
  assert(refuses(mod_session_generate(session, prompts, lengths, 2, &sampling,
                                      take, &stopped),
                 "top_p"));
}

int main(void) {
  mod_model *model = NULL;
  assert(mod_model_load(mod_get_program(), NULL, &model) == MOD_OK);
  assert(mod_session_create(model, 2, &session) == MOD_OK);
  assert(!strcmp(mod_model_router(model, 0), "1") &&
         !mod_model_router(model, 1));
  assert(refuses(mod_session_set_entry(session, "step"), "mod_session_append"));
  checkSequences();
  checkGenerating();
  mod_session_free(session);
  mod_model_free(model);
  puts("passed");
  return 0;
}
