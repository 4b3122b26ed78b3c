/* A simulator in C or C++, as a Millpond environment. Build a shared library that defines these
 * functions, and give it to the actor with --library.
 *
 * Each lane is one simulator. Calls for one simulator all come from one thread, but different
 * simulators may run at once, so keep no mutable globals. A function that returns `const char *`
 * returns NULL for success, or else a message that lasts until the thread's next call. No C++
 * exception may leave one. `settings` and `options` are "key=value" strings, ending in NULL.
 */
#ifndef MILLPOND_H
#define MILLPOND_H

#include <stddef.h>
#include <stdint.h>

#define MILLPOND_ABI 1

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

enum { MILLPOND_FLOAT32, MILLPOND_FLOAT64, MILLPOND_INT32, MILLPOND_INT64, MILLPOND_UINT8 };

/* One array of the observation, row-major. */
typedef struct {
    const char *name; /* a dot nests it, as in "action_mask.kind" */
    int32_t dtype;
    int32_t shape[4]; /* the axes that it does not have are 0 */
} millpond_array;

/* One kind of action. It has `choices`, or `coordinates` from 0 to 1, or neither. A single kind
 * with no name is a plain action: one of `choices`, or `coordinates` from -1 to 1. */
typedef struct {
    const char *name;
    int32_t choices, coordinates;
} millpond_kind;

/* What it points to must last as long as the simulator. */
typedef struct {
    const char *version;  /* all actors of a run must agree on this, */
    uint64_t config_hash; /* and on this; 0 stands for a hash of the run's settings */
    const millpond_array *observation;
    const millpond_kind *kinds;
    int32_t observation_count, kind_count;
    int32_t frame_height, frame_width; /* for millpond_render */
} millpond_spec;

/* What an action led to. It comes in as zeros, with `ticks` 1. */
typedef struct {
    double reward;      /* the one that trains, discounted to the action's first tick */
    int64_t raw_reward; /* the exact score, from which returns are reported */
    int32_t ticks;
    uint8_t terminated, truncated;
    uint8_t censored; /* truncated inside an action that cannot be resumed */
} millpond_outcome;

uint32_t millpond_abi(void);     /* return MILLPOND_ABI */
const char *millpond_name(void); /* the environment's id */

/* `settings` are env.kwargs. `spec` comes in as zeros. */
const char *millpond_create(const char *const *settings, void **sim, millpond_spec *spec);
void millpond_destroy(void *sim);

/* Both write every array of the observation to obs[i], in the order of the spec. */
const char *millpond_reset(void *sim, uint32_t seed, const char *const *options, void *const *obs);
const char *millpond_step(void *sim, int32_t kind, int32_t choice, const float *coordinates,
                          void *const *obs, millpond_outcome *outcome);

/* The rest are optional. Cloning returns the state's size, and writes it only if it fits. */
size_t millpond_clone_state(void *sim, void *state, size_t room);
const char *millpond_restore_state(void *sim, const void *state, size_t size);
uint64_t millpond_state_hash(void *sim);
const char *millpond_render(void *sim, uint8_t *rgb); /* [frame_height][frame_width][3] */

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif
#endif
