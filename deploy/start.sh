#!/bin/sh
# The container's command: the live feed when there is a key or a feed address, else a simulated market.
if [ -n "${POLYGON_API_KEY}${MASSIVE_API_KEY}${WARPTAPE_URL}" ]; then
    exec warptape run
fi
echo "There is no POLYGON_API_KEY in .env, so this runs on a SIMULATED market." >&2
exec warptape demo --seconds 0
