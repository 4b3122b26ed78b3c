// A simulator that shows what it was given. Macros choose its name and its faults.
#include <cstring>

#include "millpond.h"

#ifndef VERSION
#define VERSION MILLPOND_ABI
#endif

static const millpond_array OBSERVATION[] = {{nullptr, MILLPOND_FLOAT64, {3, 0, 0, 0}}};
static const millpond_kind KIND[] = {{nullptr, CHOICES, CHOICES ? 0 : 2}};

uint32_t millpond_abi() { return VERSION; }
const char *millpond_name() { return NAME; }

const char *millpond_create(const char *const *, void **sim, millpond_spec *spec) {
    *sim = new int;
    *spec = {"echo 2", UINT64_MAX, OBSERVATION, KIND, 1, 1, 0, 0};
    return nullptr;
}

void millpond_destroy(void *sim) { delete static_cast<int *>(sim); }

const char *millpond_reset(void *, uint32_t seed, const char *const *options, void *const *obs) {
    double seen[] = {double(seed), options[0] && !strcmp(options[0], "map.wet=true") ? 1.0 : 0.0, 0};
    memcpy(obs[0], seen, sizeof seen);
    return nullptr;
}

#ifndef NO_STEP
const char *millpond_step(void *, int32_t, int32_t choice, const float *coordinates,
                          void *const *obs, millpond_outcome *outcome) {
    if (choice == 2) return "two is too many";
    double seen[] = {double(choice), CHOICES ? 0 : coordinates[0], CHOICES ? 0 : coordinates[1]};
    memcpy(obs[0], seen, sizeof seen);
    outcome->raw_reward = INT64_MAX - choice;
    return nullptr;
}
#endif

#ifdef HALF_A_SNAPSHOT
size_t millpond_clone_state(void *, void *, size_t) { return 0; }
#endif
