-- Comes before every script. Each script is one atomic transition of one run.
local meta = KEYS[1]      -- hash: the run's state, and its trainer's token and progress
local queues = {          -- sorted sets: slot -> when it can be claimed
  sample = KEYS[2],
  score = KEYS[3],
}
local leases = KEYS[4]    -- hash: slot -> the current lease's token
local pending = KEYS[5]   -- hash: slot -> a group that waits for scores, or for a draw
local scored = KEYS[6]    -- hash: slot -> a finished group
local accepted = KEYS[7]  -- hash: stage:slot -> the token of the accepted submit, step:N -> slots
local setbacks = KEYS[8]  -- hash: failed:slot and expired:slot -> a count
local hosts = KEYS[9]     -- sorted set: trainer host -> when it loses its place
local rendezvous = KEYS[10]  -- hash: what its nodes tell each other
local engines = KEYS[11]  -- hash: trainer host -> the engines that it runs for this run

local logs = KEYS[12]     -- stream: what its members can read

local function now()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function get(field)
  return redis.call('HGET', meta, field)
end

-- A slot that nobody holds is ranked by its number, which is below any time.
local function enqueue(stage, slot)
  redis.call('ZADD', queues[stage], slot, slot)
end

local function holds(stage, slot, token)
  return redis.call('HGET', leases, slot) == token and redis.call('ZSCORE', queues[stage], slot)
end

-- Notes that the run has moved on, and so is not waiting.
local function moved()
  redis.call('HSET', meta, 'moved', now())
end

local function announce(topic)
  redis.call('PUBLISH', 'groupmesh:events', topic)
end

-- Gives a host a place, or renews it, unless the run has all the nodes that it may.
local function seat(host)
  local time = now()
  redis.call('ZREMRANGEBYSCORE', hosts, '-inf', time)
  local is_full = redis.call('ZCARD', hosts) >= tonumber(get('max_nodes'))
  if is_full and not redis.call('ZSCORE', hosts, host) then return false end
  redis.call('ZADD', hosts, time + get('seat_ms'), host)
  return true
end

-- Fences the trainer and voids every lease. Accepted groups stay.
local function detach()
  redis.call('HDEL', meta, 'token', 'metrics')
  redis.call('HSET', meta, 'window_end', 0)
  redis.call('DEL', queues.sample, leases, setbacks)
  for _, slot in ipairs(redis.call('ZRANGE', queues.score, 0, -1)) do
    enqueue('score', slot)
  end
end
