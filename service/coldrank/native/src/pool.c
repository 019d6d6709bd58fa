/* Helper threads that join a request while cores are idle. They start on demand and are shared by all models. */
#include "pool.h"

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct offer {
    void (*work)(void *);
    void *argument;
    int places, working; /* helpers that may still join, and that have joined and not finished */
    struct offer *next;
} offer;

static struct pool {
    pthread_mutex_t lock;
    pthread_cond_t offered, finished;
    offer *offers;
    int helpers, promised, busy; /* busy counts the callers, and the helpers that they were promised */
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL, 0, 0, 0};

/* The child of a fork has none of its parent's threads. */
static void forget_helpers(void) {
    pool = (struct pool){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL, 0, 0, 0};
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
        open->places--, open->working++;
        pthread_mutex_unlock(&pool.lock);
        open->work(open->argument);
        pthread_mutex_lock(&pool.lock);
        if (--open->working == 0) pthread_cond_broadcast(&pool.finished);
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

void share_work(void (*work)(void *), void *argument, int wanted, int threads) {
    pthread_mutex_lock(&pool.lock);
    int idle = threads - pool.busy, extra = (wanted < idle ? wanted : idle) - 1;
    if (extra < 0) extra = 0;
    offer mine = {work, argument, extra, 0, pool.offers};
    pool.offers = &mine;
    pool.busy += 1 + extra, pool.promised += extra;
    while (pool.helpers < pool.promised && start_helper()) pool.helpers++;
    pthread_mutex_unlock(&pool.lock);
    for (int helper = 0; helper < extra; helper++) pthread_cond_signal(&pool.offered);

    work(argument);

    pthread_mutex_lock(&pool.lock);
    offer **link = &pool.offers;
    while (*link != &mine) link = &(*link)->next;
    *link = mine.next;
    while (mine.working) pthread_cond_wait(&pool.finished, &pool.lock);
    pool.busy -= 1 + extra, pool.promised -= extra;
    pthread_mutex_unlock(&pool.lock);
}
