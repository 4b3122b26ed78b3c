/* A shooting gallery. Red and yellow ducks swim across, and a sign says which colour pays, but only
 * for the first few ticks. An action waits some ticks, or lobs a ball at a point and lasts until it
 * lands. Balls come back slowly. The round ends when 12 ducks are down, or when time is up.
 *
 * Settings: gamma (0.9), the discount for each tick. Options: ticks (160), a round's length.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "millpond.h"

enum { DUCKS = 4, BALLS = 3, RELOAD_TICKS = 8, SIGN_TICKS = 16, LAST_DUCK = 12, SIDE = 160 };
enum { WAIT, SHOOT };
enum { OBS_STATUS, OBS_DUCKS, OBS_DUCKS_MASK, OBS_KINDS, OBS_WAITS, OBS_WANTED, OBS_PROGRESS };
static const int WAITS[] = {1, 2, 4, 8};
static const float SPLASH = 0.2f;

typedef struct {
    float x, y, speed;
    int32_t colour; /* -1 for red, 1 for yellow, 0 for an empty place */
} Duck;

/* All that a snapshot needs. It has no padding, so equal states have equal bytes. */
typedef struct {
    uint64_t random;
    Duck ducks[DUCKS];
    int32_t tick, last_tick, balls, reload, wanted, downed;
    float splash_x, splash_y;
} State;

typedef struct {
    State state;
    double gamma;
} Gallery;

static const millpond_array OBSERVATION[] = {
    {"status", MILLPOND_FLOAT32, {3}},
    {"ducks", MILLPOND_FLOAT32, {DUCKS, 4}},
    {"ducks_mask", MILLPOND_UINT8, {DUCKS}},
    {"action_mask.kind", MILLPOND_UINT8, {2}},
    {"action_mask.wait", MILLPOND_UINT8, {4}},
    {"wanted", MILLPOND_FLOAT32, {1}},
    {"progress", MILLPOND_FLOAT32, {1}},
};
static const millpond_kind KINDS[] = {{"wait", 4, 0}, {"shoot", 0, 2}};

static float uniform(State *s) { /* the top bits of a linear congruential generator */
    s->random = s->random * 6364136223846793005u + 1442695040888963407u;
    return (float)(s->random >> 40) / (1 << 24);
}

static uint64_t digest(const void *data, size_t size) { /* FNV-1a */
    uint64_t hash = 14695981039346656037u;
    for (size_t i = 0; i < size; i++) hash = (hash ^ ((const uint8_t *)data)[i]) * 1099511628211u;
    return hash;
}

/* Reads the one key that `pairs` may have. Returns 0 for another key, or for no number. */
static int read_number(const char *const *pairs, const char *key, double *value) {
    size_t length = strlen(key);
    for (; *pairs; pairs++) {
        char *end;
        if (strncmp(*pairs, key, length) || (*pairs)[length] != '=') return 0;
        *value = strtod(*pairs + length + 1, &end);
        if (*end) return 0;
    }
    return 1;
}

static void launch(State *s, Duck *duck, int anywhere) {
    float direction = uniform(s) < 0.5f ? 1.0f : -1.0f;
    duck->speed = direction * (0.006f + 0.008f * uniform(s));
    duck->x = anywhere ? uniform(s) : direction < 0;
    duck->y = 0.1f + 0.8f * uniform(s);
    duck->colour = uniform(s) < 0.5f ? 1 : -1;
}

static void advance(State *s) {
    for (Duck *duck = s->ducks; duck < s->ducks + DUCKS; duck++) {
        duck->x += duck->speed;
        if (duck->x < 0 || duck->x > 1) *duck = (Duck){0};
        if (!duck->colour && uniform(s) < 0.08f) launch(s, duck, 0);
    }
    if (s->balls < BALLS && ++s->reload == RELOAD_TICKS) s->balls++, s->reload = 0;
    s->tick++;
}

/* The colour of the duck that a ball at (x, y) brings down, or 0. */
static int land(State *s, float x, float y) {
    Duck *nearest = NULL;
    float least = SPLASH;
    for (Duck *duck = s->ducks; duck < s->ducks + DUCKS; duck++) {
        float distance = hypotf(duck->x - x, duck->y - y);
        if (duck->colour && distance < least) nearest = duck, least = distance;
    }
    s->splash_x = x, s->splash_y = y;
    if (!nearest) return 0;
    int colour = nearest->colour;
    *nearest = (Duck){0};
    s->downed++;
    return colour;
}

static int may_wait(const State *s, int choice) { return s->balls < BALLS || WAITS[choice] <= 2; }

static void observe(const State *s, void *const *obs) {
    float *status = obs[OBS_STATUS], (*ducks)[4] = obs[OBS_DUCKS];
    uint8_t *live = obs[OBS_DUCKS_MASK], *kinds = obs[OBS_KINDS], *waits = obs[OBS_WAITS];
    status[0] = s->tick < SIGN_TICKS ? (float)s->wanted : 0;
    status[1] = (float)s->balls / BALLS;
    status[2] = (float)s->reload / RELOAD_TICKS;
    for (int i = 0; i < DUCKS; i++) {
        const Duck *duck = &s->ducks[i];
        ducks[i][0] = duck->x, ducks[i][1] = duck->y;
        ducks[i][2] = duck->speed, ducks[i][3] = (float)duck->colour;
        live[i] = duck->colour != 0;
    }
    kinds[WAIT] = 1, kinds[SHOOT] = s->balls > 0;
    for (int i = 0; i < 4; i++) waits[i] = (uint8_t)may_wait(s, i);
    *(float *)obs[OBS_WANTED] = (float)s->wanted;
    *(float *)obs[OBS_PROGRESS] = (float)s->downed / LAST_DUCK;
}

uint32_t millpond_abi(void) { return MILLPOND_ABI; }
const char *millpond_name(void) { return "Gallery"; }

const char *millpond_create(const char *const *settings, void **sim, millpond_spec *spec) {
    double gamma = 0.9;
    if (!read_number(settings, "gamma", &gamma) || !(gamma >= 0 && gamma <= 1))
        return "the only setting is gamma, from 0 to 1";
    Gallery *gallery = *sim = calloc(1, sizeof *gallery);
    if (!gallery) return "out of memory";
    gallery->gamma = gamma;
    *spec = (millpond_spec){.version = "1",
                            .observation = OBSERVATION,
                            .observation_count = sizeof OBSERVATION / sizeof *OBSERVATION,
                            .kinds = KINDS,
                            .kind_count = sizeof KINDS / sizeof *KINDS,
                            .frame_height = SIDE,
                            .frame_width = SIDE};
    return NULL;
}

void millpond_destroy(void *sim) { free(sim); }

const char *millpond_reset(void *sim, uint32_t seed, const char *const *options, void *const *obs) {
    State *s = &((Gallery *)sim)->state;
    double ticks = 160;
    if (!read_number(options, "ticks", &ticks) || !(ticks >= 1 && ticks <= 1e9))
        return "the only option is ticks, from 1 up";
    *s = (State){.random = digest(&seed, sizeof seed), .last_tick = (int32_t)ticks, .balls = BALLS};
    s->splash_x = -1;
    uniform(s);
    s->wanted = uniform(s) < 0.5f ? 1 : -1;
    for (int i = 0; i < DUCKS - 1; i++) launch(s, &s->ducks[i], 1);
    observe(s, obs);
    return NULL;
}

const char *millpond_step(void *sim, int32_t kind, int32_t choice, const float *coordinates,
                          void *const *obs, millpond_outcome *outcome) {
    Gallery *gallery = sim;
    State *s = &gallery->state;
    if (kind == SHOOT ? s->balls == 0 : !may_wait(s, choice)) return "its mask forbids that action";
    int ticks = kind == SHOOT ? 2 + (int)(4 * coordinates[1]) : WAITS[choice];
    s->balls -= kind == SHOOT;
    s->splash_x = -1;
    for (outcome->ticks = 0; outcome->ticks < ticks && s->tick < s->last_tick; outcome->ticks++)
        advance(s);
    /* A wait that is cut short is just a shorter wait. Of a ball in the air, nothing is known. */
    outcome->censored = kind == SHOOT && outcome->ticks < ticks;
    if (kind == SHOOT && !outcome->censored) {
        int paid = land(s, coordinates[0], coordinates[1]) * s->wanted;
        outcome->raw_reward = 100 * paid;
        /* The wrong duck costs less in training, so that aiming pays before the sign is read. */
        outcome->reward = (paid < 0 ? -0.5 : paid) * pow(gallery->gamma, ticks - 1);
    }
    outcome->terminated = s->downed == LAST_DUCK;
    outcome->truncated = s->tick == s->last_tick;
    observe(s, obs);
    return NULL;
}

size_t millpond_clone_state(void *sim, void *state, size_t room) {
    const State *s = &((Gallery *)sim)->state;
    uint64_t check = digest(s, sizeof *s);
    if (room >= sizeof *s + sizeof check) {
        memcpy(state, s, sizeof *s);
        memcpy((char *)state + sizeof *s, &check, sizeof check);
    }
    return sizeof *s + sizeof check;
}

const char *millpond_restore_state(void *sim, const void *state, size_t size) {
    uint64_t check;
    if (size != sizeof(State) + sizeof check) return "the snapshot has the wrong size";
    memcpy(&check, (const char *)state + sizeof(State), sizeof check);
    if (check != digest(state, sizeof(State))) return "the snapshot is corrupt";
    memcpy(&((Gallery *)sim)->state, state, sizeof(State));
    return NULL;
}

uint64_t millpond_state_hash(void *sim) { return digest(&((Gallery *)sim)->state, sizeof(State)); }

const char *millpond_render(void *sim, uint8_t *rgb) {
    static const uint8_t RED[] = {220, 60, 50}, WATER[] = {30, 70, 110}, YELLOW[] = {245, 205, 60};
    static const uint8_t WHITE[] = {235, 240, 245};
    const State *s = &((Gallery *)sim)->state;
    for (int pixel = 0; pixel < SIDE * SIDE; pixel++) {
        float x = (float)(pixel % SIDE) / SIDE, y = 1 - (float)(pixel / SIDE) / SIDE;
        const uint8_t *colour = WATER;
        for (const Duck *duck = s->ducks; duck < s->ducks + DUCKS; duck++)
            if (duck->colour && hypotf(duck->x - x, duck->y - y) < 0.04f)
                colour = duck->colour < 0 ? RED : YELLOW;
        if (fabsf(hypotf(s->splash_x - x, s->splash_y - y) - SPLASH) < 0.005f) colour = WHITE;
        if (y > 0.96f && s->tick < SIGN_TICKS) colour = s->wanted < 0 ? RED : YELLOW;
        for (int ball = 0; ball < s->balls; ball++)
            if (hypotf(0.03f + 0.05f * (float)ball - x, 0.03f - y) < 0.015f) colour = WHITE;
        memcpy(rgb + 3 * pixel, colour, 3);
    }
    return NULL;
}
