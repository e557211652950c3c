local found = {}
for _, host in ipairs(redis.call('ZRANGE', hosts, now(), '+inf', 'BYSCORE')) do
  table.insert(found, redis.call('HGET', engines, host) or '')
end
return found
