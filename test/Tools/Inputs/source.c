/* Checks sources through the C API, and that a warm step allocates nothing. The
 * model's inputs are a source's mask, ids, their mask, positions and a source.
 */

#ifndef MOD_RUNTIME_H
#include "model.h"
#endif

#include "allocations.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

enum { width = 32, rows = 40, most = 20, idsPort = 1, sourcePort = 4 };

struct Text {
  int64_t tokens[most];
  int count, allocations, quietSteps;
};

static int32_t take(void *context, int32_t sequence, int64_t token) {
  struct Text *text = context;
  assert(sequence == 0 && token != 3);
  text->tokens[text->count++] = token;
  text->quietSteps += text->allocations == allocations;
  text->allocations = allocations;
  return 0;
}

int main(void) {
  mod_model *model = NULL;
  mod_session *session = NULL;
  assert(mod_model_load(mod_get_program(), NULL, &model) == MOD_OK);
  assert(mod_session_create(model, 2, &session) == MOD_OK);
  const mod_input_info *info = mod_model_input_info(model, sourcePort);
  assert(info->is_source && !strcmp(info->role, "features") &&
         !strcmp(info->axes[1], "source"));
  assert(!mod_model_input_info(model, sourcePort + 1));

  static float states[rows * width], first[width], again[width];
  for (int i = 0; i < rows * width; ++i)
    states[i] = (float)(i * i % 17) / 8 - 1;
  int64_t id = 5, one[] = {1, 1, width}, shape[] = {1, rows, width};
  mod_tensor inputs[sourcePort + 1] = {0};
  inputs[sourcePort] = (mod_tensor){states, MOD_F32, 3, shape, MOD_HOST};
  assert(mod_session_set_source(session, 0, inputs) == MOD_OK);

  const int64_t *prompt = &id, never = 3;
  size_t length = 1;
  mod_sampling sampling = {most, 2, 0, 0.9F, 7, NULL, 0};
  mod_filters filters = {1.2F, 0.01F, &never, NULL, 1, 0};
  struct Text text = {0};
  assert(!mod_session_continue(session, &prompt, &length, 1, &sampling,
                               &filters, take, &text));
  /* In the others, a cache grows, or the list of tokens to penalise. */
  assert(text.count == most && text.quietSteps >= most / 2);

  /* The same step, with the source given again and left out. */
  inputs[idsPort] = (mod_tensor){&id, MOD_I64, 2, one, MOD_HOST};
  mod_tensor output = {first, MOD_F32, 3, one, MOD_HOST};
  assert(mod_session_append(session, NULL, inputs, &output) == MOD_OK);
  output.data = again;
  for (int round = 0; round < 2; ++round) {
    int before = allocations;
    assert(mod_session_rewind(session, 0, most) == MOD_OK);
    assert(mod_session_append(session, NULL, inputs, &output) == MOD_OK);
    assert(allocations == before);
    for (int i = 0; i < width; ++i)
      assert(first[i] == again[i]);
    inputs[sourcePort] = (mod_tensor){0};
  }

  assert(mod_session_rewind(session, 0, 0) == MOD_OK);
  assert(mod_session_cache_bytes(session) == 0);
  assert(mod_session_append(session, NULL, inputs, &output) ==
             MOD_INVALID_ARGUMENT &&
         strstr(mod_last_error(), "has no source"));
  mod_session_free(session);
  mod_model_free(model);
  puts("passed");
  return 0;
}
