#pragma once
#include <stdbool.h>

/* Call `work` on this thread and on up to `wanted - 1` helpers, as long as no more than `threads` are then at work.
 * Any one call must be able to do all the work, since a helper that is late is not waited for.
 * With `more_follows`, the helpers stay awake for a moment, for the caller's next piece of work. */
void share_work(void (*work)(void *), void *argument, int wanted, int threads, bool more_follows);
