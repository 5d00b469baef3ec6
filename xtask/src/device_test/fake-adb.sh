#!/bin/sh
# For tests: an adb whose one phone, ABC, is the folder that holds the link to this script.
phone=$(dirname "$0")
[ "$1 $2" = "-s ABC" ] || { echo "adb: device '$2' not found" >&2; exit 1; }
shift 2
getprop() { echo "value of $1"; }
case $1 in
    get-state) echo device ;;
    push) cp "$2" "$phone$3" ;;
    shell) eval "$(echo "$2" | sed "s# /data/# $phone/data/#g")" ;;
    logcat) echo "a line of the log" ;;
    *) exit 1 ;;
esac
