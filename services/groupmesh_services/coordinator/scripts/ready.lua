-- From the end, because the last slots are the likeliest to be missing.
for slot = ARGV[2] - 1, tonumber(ARGV[1]), -1 do
  if redis.call('HEXISTS', scored, slot) == 0 then return false end
end
return true
