/* A simulator that is all arithmetic: bodies under each other's gravity, one of them pushed. */
#include <math.h>
#include <stdlib.h>

#include "millpond.h"

enum { BODIES = 64, SUBSTEPS = 16, STEPS = 200 };
typedef struct {
    float bodies[BODIES][4]; /* x, y, and their rates */
    int steps;
} World;

static const millpond_array OBSERVATION[] = {{NULL, MILLPOND_FLOAT32, {BODIES, 4}}};
static const millpond_kind PUSH[] = {{NULL, 0, 2}};

static const char *observe(const World *world, void *const *obs) {
    for (int i = 0; i < BODIES * 4; i++) ((float *)obs[0])[i] = world->bodies[i / 4][i % 4];
    return NULL;
}

uint32_t millpond_abi(void) { return MILLPOND_ABI; }
const char *millpond_name(void) { return "NBody"; }
void millpond_destroy(void *sim) { free(sim); }

const char *millpond_create(const char *const *settings, void **sim, millpond_spec *spec) {
    if (*settings) return "there are no settings";
    *spec = (millpond_spec){"1", 0, OBSERVATION, PUSH, 1, 1, 0, 0};
    return (*sim = malloc(sizeof(World))) ? NULL : "out of memory";
}

const char *millpond_reset(void *sim, uint32_t seed, const char *const *options, void *const *obs) {
    World *world = sim;
    if (*options) return "there are no options";
    *world = (World){0};
    for (int i = 0; i < BODIES * 2; i++) {
        seed = seed * 1664525u + 1013904223u;
        world->bodies[i / 2][i % 2] = (float)(seed >> 8) / (1 << 24);
    }
    return observe(world, obs);
}

const char *millpond_step(void *sim, int32_t kind, int32_t choice, const float *push,
                          void *const *obs, millpond_outcome *outcome) {
    World *world = sim;
    const float dt = 1e-4f;
    (void)kind, (void)choice;
    for (int substep = 0; substep < SUBSTEPS; substep++) {
        world->bodies[0][2] += dt * push[0], world->bodies[0][3] += dt * push[1];
        for (int i = 0; i < BODIES; i++) {
            float *body = world->bodies[i], ax = 0, ay = 0;
            for (int j = 0; j < BODIES; j++) {
                float dx = world->bodies[j][0] - body[0], dy = world->bodies[j][1] - body[1];
                float square = dx * dx + dy * dy + 0.01f, pull = 1 / (square * sqrtf(square));
                ax += pull * dx, ay += pull * dy;
            }
            body[0] += dt * (body[2] += dt * ax), body[1] += dt * (body[3] += dt * ay);
        }
    }
    outcome->reward = (double)(outcome->raw_reward = world->bodies[0][0] > 0.5f);
    outcome->truncated = ++world->steps == STEPS;
    return observe(world, obs);
}
