/* Runs a compiled text model on the token ids given as arguments.
 *
 *   mod-compile routed.onnx -o model.so
 *   cc -I. run_model.c ./model.so -Wl,-rpath,'$ORIGIN' -o run_model
 *   ./run_model 15 7 42
 */

#ifndef MOD_RUNTIME_H
#include "model.h"
#endif

#include <stdio.h>
#include <stdlib.h>

enum { mostTokens = 1024 };

static void check(mod_status status) {
  if (status == MOD_OK)
    return;
  fprintf(stderr, "error: %s\n", mod_last_error());
  exit(1);
}

int main(int argc, char **argv) {
  int64_t ids[mostTokens], mask[mostTokens], shape[] = {1, argc - 1};
  if (shape[1] < 1 || shape[1] > mostTokens)
    return 1;
  for (int i = 0; i < shape[1]; ++i) {
    ids[i] = strtoll(argv[i + 1], NULL, 10);
    mask[i] = 1;
  }

  mod_model *model = NULL;
  mod_session *session = NULL;
  check(mod_model_load(mod_get_program(), NULL, &model));
  check(mod_session_create(model, 0, &session));

  /* This model takes input_ids and attention_mask, and gives B x S x N floats.
   */
  mod_tensor inputs[] = {{ids, MOD_I64, 2, shape, MOD_HOST},
                         {mask, MOD_I64, 2, shape, MOD_HOST}};
  int64_t sizes[3];
  check(mod_session_output_shape(session, inputs, 0, sizes));
  float *values = calloc(sizes[1] * sizes[2], sizeof *values);
  mod_tensor output = {values, MOD_F32, 3, sizes, MOD_HOST};
  check(mod_session_run(session, inputs, &output));

  for (int64_t i = 0; i < sizes[2]; ++i)
    printf("%.9g\n", values[(sizes[1] - 1) * sizes[2] + i]);
  free(values);
  mod_session_free(session);
  mod_model_free(model);
  return 0;
}
