-- Tells if a worker that cannot set the run up should end it: no other has shown that it can.
local stage, slot, token = unpack(ARGV)
return holds(stage, slot, token) and not get('proven:' .. stage) and 1 or 0
