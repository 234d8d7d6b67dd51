# The loop of driver.bash for a plain POSIX shell. It cannot abandon a command, so after a timeout
# the agent replaces it. `command` keeps a syntax error from ending the shell.

exec 7<&3 8<&4 9>&5 3<&- 4<&- 5>&-;
if [ -s /proc/self/fd/6 ]; then { command . /proc/self/fd/6; cd -- "$PWD"; } 2>/dev/null; fi;
exec 6<&-;
__dsec_status=0;
__dsec_last() { return "$__dsec_status"; };

while { command read -r __dsec_line <&7; } 2>/dev/null; do
  for __dsec_line in once; do
    { __dsec_last && :; } 2>/dev/null;
    command . /proc/self/fd/8 7<&- 9>&-;
  done;
  {
    __dsec_status=$?;
    { export PWD; export -p; command printf '\0'; } >&9;
    command echo "$__dsec_status" >&7;
  } 2>/dev/null;
done
