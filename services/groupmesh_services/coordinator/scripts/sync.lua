local token, step, policy, metrics = unpack(ARGV, 1, 4)
local saved_end, window_start, window_end = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local saved_step, passed_over, most_queued = tonumber(ARGV[8]), cjson.decode(ARGV[9]), tonumber(ARGV[10])
if get('token') ~= token or get('state') ~= 'running' then return false end
if get('policy') == policy and tonumber(get('freed')) == saved_end
    and tonumber(get('window_end')) == window_end then
  return true
end
if redis.call('ZCARD', queues.sample) > most_queued then return false end

local function free(slot)
  for _, hash in ipairs({leases, pending, scored}) do redis.call('HDEL', hash, slot) end
  for _, queue in pairs(queues) do redis.call('ZREM', queue, slot) end
  redis.call('HDEL', accepted, 'sample:' .. slot, 'score:' .. slot)
  redis.call('HDEL', setbacks, 'failed:' .. slot, 'expired:' .. slot)
end
-- A trainer can name any step, so the work is bounded by what is stored.
local freed = tonumber(get('freed') or saved_end)
local stored = redis.call('HLEN', scored) + most_queued
for slot = freed, math.min(saved_end, freed + stored) - 1 do free(slot) end
for chosen = saved_step, 1, -1 do
  if redis.call('HDEL', accepted, 'step:' .. chosen) == 0 then break end
end

local function open(slot)
  if redis.call('HEXISTS', scored, slot) == 0 and not redis.call('ZSCORE', queues.score, slot) then
    redis.call('ZADD', queues.sample, 'NX', slot, slot)
  end
end
for _, slot in ipairs(passed_over) do open(slot) end
for slot = window_start, window_end - 1 do open(slot) end
-- The rest are pairs of a slot and the group that names its row.
for index = 11, #ARGV, 2 do
  if redis.call('ZSCORE', queues.sample, ARGV[index]) then
    redis.call('HSETNX', pending, ARGV[index], ARGV[index + 1])
  end
end
redis.call('HSET', meta, 'step', step, 'policy', policy, 'metrics', metrics, 'freed', saved_end,
  'window_end', window_end)
moved()
announce('sample')
announce('run')
return true
