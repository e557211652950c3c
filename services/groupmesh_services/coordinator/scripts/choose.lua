-- Returns a step's slots once all are scored: the first `due` candidates, and the lowest others.
local field, size, due = 'step:' .. ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local candidates = cjson.decode(ARGV[4])
local has_choice = #candidates > size

-- After a rollback, a step takes the same slots. Others might be from weights later than its own.
local earlier = has_choice and redis.call('HGET', accepted, field)
if earlier then
  local is_open, slots, fits = {}, cjson.decode(earlier), true
  for _, slot in ipairs(candidates) do is_open[slot] = true end
  for _, slot in ipairs(slots) do fits = fits and is_open[slot] end
  if fits then candidates, due = slots, size end
end

-- From the end, because the last slots are the likeliest to be missing.
for index = due, 1, -1 do
  if redis.call('HEXISTS', scored, candidates[index]) == 0 then return {} end
end
local chosen = {}
for index, slot in ipairs(candidates) do
  if #chosen == size then break end
  if index <= due or redis.call('HEXISTS', scored, slot) == 1 then table.insert(chosen, slot) end
end
if #chosen < size then return {} end
if has_choice then redis.call('HSET', accepted, field, cjson.encode(chosen)) end
return chosen
