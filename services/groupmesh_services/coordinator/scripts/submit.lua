-- Takes five arguments for each group, and says of each whether it is accepted.
local function submit(stage, slot, token, destination, group)
  if redis.call('HGET', accepted, stage .. ':' .. slot) == token then return 1 end
  if not holds(stage, slot, token) then return 0 end

  redis.call('HSET', accepted, stage .. ':' .. slot, token)
  redis.call('HSET', meta, 'proven:' .. stage, 1, 'moved', now())
  redis.call('HDEL', leases, slot)
  redis.call('HDEL', setbacks, 'failed:' .. slot, 'expired:' .. slot)
  redis.call('ZREM', queues[stage], slot)
  if destination == 'scored' then
    redis.call('HDEL', pending, slot)
    redis.call('HSET', scored, slot, group)
  else
    redis.call('HSET', pending, slot, group)
    -- After a rollback a redraw may lie past the window. Sampling it now would be too stale.
    if destination == 'score' or tonumber(slot) < tonumber(get('window_end')) then
      enqueue(destination, slot)
    end
  end
  return 1, destination
end

local outcomes, changed = {}, {}
for first = 1, #ARGV, 5 do
  local outcome, destination = submit(unpack(ARGV, first, first + 4))
  table.insert(outcomes, outcome)
  if destination then changed[destination] = true end
end
for destination in pairs(changed) do announce(destination) end
return outcomes
