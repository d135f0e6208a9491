// Reloads the report of a run in progress. A reload resets zooming and sorting, so any input postpones it.
"use strict";

const RELOAD_DELAY_MS = 15000;
let reloadTimer;

function scheduleReload() {
  clearTimeout(reloadTimer);
  reloadTimer = setTimeout(() => (document.hidden ? scheduleReload() : location.reload()), RELOAD_DELAY_MS);
}

for (const type of ["pointermove", "pointerdown", "keydown", "scroll"]) addEventListener(type, scheduleReload, true);
scheduleReload();
