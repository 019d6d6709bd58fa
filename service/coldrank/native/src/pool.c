/* Helper threads that join a request while cores are idle. They start on demand and are shared by all models. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <time.h>

/* Waking a thread takes tens of microseconds, so a wait that is expected to be this short is spent spinning. */
enum { SPIN_NANOSECONDS = 200000 };

typedef struct offer {
    void (*work)(void *);
    void *argument;
    bool more_follows;
    int places;          /* helpers that may still join */
    _Atomic int working; /* helpers that have joined and not finished */
    struct offer *next;
} offer;

static struct pool {
    pthread_mutex_t lock;
    pthread_cond_t offered, finished;
    offer *offers;
    int helpers, promised, busy; /* busy counts the callers, and the helpers that they were promised */
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL, 0, 0, 0};

static _Atomic int open_places; /* of all the offers */

static long long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* With the lock held, which it lets go of meanwhile: wait briefly for a count to be zero, or to be above zero. */
static void spin_until(_Atomic int *count, bool is_zero) {
    pthread_mutex_unlock(&pool.lock);
    for (long long end = nanoseconds() + SPIN_NANOSECONDS; (*count == 0) != is_zero && nanoseconds() < end;) continue;
    while (pthread_mutex_trylock(&pool.lock)) sched_yield(); /* to wait for the lock would be to sleep after all */
}

/* The child of a fork has none of its parent's threads. */
static void forget_helpers(void) {
    pool = (struct pool){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL, 0, 0, 0};
    open_places = 0;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_helpers); }

static void *help(void *unused) {
    pthread_mutex_lock(&pool.lock);
    for (;;) {
        offer *open = pool.offers;
        while (open && !open->places) open = open->next;
        if (!open) {
            pthread_cond_wait(&pool.offered, &pool.lock);
            continue;
        }
        open->places--;
        open_places--;
        open->working++;
        bool stays = open->more_follows;
        pthread_mutex_unlock(&pool.lock);
        open->work(open->argument);
        pthread_mutex_lock(&pool.lock);
        if (--open->working == 0) pthread_cond_broadcast(&pool.finished);
        if (stays) spin_until(&open_places, false);
    }
    return unused;
}

/* A helper blocks every signal, so that signals still reach Python's main thread. */
static bool start_helper(void) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, help, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) pthread_detach(thread);
    return started;
}

void share_work(void (*work)(void *), void *argument, int wanted, int threads, bool more_follows) {
    pthread_mutex_lock(&pool.lock);
    int idle = threads - pool.busy, extra = (wanted < idle ? wanted : idle) - 1;
    if (extra < 0) extra = 0;
    offer mine = {work, argument, more_follows, extra, 0, pool.offers};
    pool.offers = &mine, open_places += extra;
    pool.busy += 1 + extra, pool.promised += extra;
    while (pool.helpers < pool.promised && start_helper()) pool.helpers++;
    pthread_mutex_unlock(&pool.lock);
    for (int helper = 0; helper < extra; helper++) pthread_cond_signal(&pool.offered);

    work(argument);

    pthread_mutex_lock(&pool.lock);
    offer **link = &pool.offers;
    while (*link != &mine) link = &(*link)->next;
    *link = mine.next, open_places -= mine.places;
    if (mine.working) spin_until(&mine.working, true);
    while (mine.working) pthread_cond_wait(&pool.finished, &pool.lock);
    pool.busy -= 1 + extra, pool.promised -= extra;
    pthread_mutex_unlock(&pool.lock);
}
