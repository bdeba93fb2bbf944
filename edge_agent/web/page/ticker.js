// A worker's timer. A browser slows a hidden tab's own timers to one call a minute.
setInterval(() => postMessage(null), 250);
